"""The HTTP service, on a loopback port of its own."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import torch

from examples.embedding_service import Embedder, Service
from tests.serving import tiny


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return tiny.bert()


@pytest.fixture(scope="module")
def ask(model):
    def ask(path, body=None):
        with closing(HTTPConnection(*service.server_address, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            return response.status, json.load(response)

    with Service(Embedder(model, tiny.tokenizer()), port=0) as service:
        thread = threading.Thread(target=service.serve_forever)
        thread.start()
        yield ask
        service.shutdown()
        thread.join()


def test_concurrent_requests_get_eagers_embeddings_with_no_new_capture(model, ask):
    requests = [[text * (1 + index % 7) for text in tiny.SENTENCES[index % 5 :]] for index in range(40)]
    requests += [[""], ["far too long " * 200]]
    captures = ask("/report")[1]["captures"]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda texts: ask("/embed", json.dumps({"texts": texts})), requests))
    tokenizer = tiny.tokenizer()
    for texts, (status, reply) in zip(requests, replies):
        assert status == 200, reply
        for text, embedding in zip(texts, reply["embeddings"], strict=True):
            mean = model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state[0].mean(0)
            torch.testing.assert_close(torch.tensor(embedding), mean / mean.norm(), atol=1e-4, rtol=1e-4)
    _, report = ask("/report")
    assert (report["captures"], report["fallbacks"]) == (captures, [])
    assert report["native_share"] > 0.99


@pytest.mark.parametrize("body", ["", "not json", "[]", '{"texts": []}', '{"texts": [1]}', '{"texts": "one"}'])
def test_a_bad_request_is_refused(ask, body):
    status, reply = ask("/embed", body)
    assert status == 400 and reply["error"]
