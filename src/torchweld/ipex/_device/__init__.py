"""The dpcpp device: plain tensors of the PrivateUse1 backend, whose memory is the host's."""
