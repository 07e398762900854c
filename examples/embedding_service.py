"""Sentence embeddings over HTTP. One optimized model serves all of the server's threads.

python examples/embedding_service.py --port 8000
curl localhost:8000/embed -d '{"texts": ["One sentence.", "And another."]}'
curl localhost:8000/report
"""

import argparse
import contextlib
import json
import logging
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

import torchweld

MAX_TEXTS = 64
MAX_BODY_BYTES = 1 << 20


class Embedder:
    def __init__(self, model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        self.model, self._tokenizer = torchweld.optimize(model.eval()), tokenizer
        self._max_length = min(tokenizer.model_max_length, model.config.max_position_embeddings)
        self._tokenizing = threading.Lock()  # a tokenizer changes its own settings at each call
        # From here on, a request that would wait for a capture gets an error instead.
        torchweld.warmup(self.model, [self._tokenize(["A first sentence.", "Another."])], strict=True)

    def _tokenize(self, texts: list[str]) -> transformers.BatchEncoding:
        with self._tokenizing:
            options = {"padding": True, "truncation": True, "max_length": self._max_length}
            return self._tokenizer(texts, return_tensors="pt", **options)

    def __call__(self, texts: list[str]) -> list[list[float]]:
        tokens = self._tokenize(texts)
        with torch.no_grad():  # each thread has a grad mode of its own
            states = self.model(**tokens).last_hidden_state
        sums = (states * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(sums).tolist()


class Handler(BaseHTTPRequestHandler):
    server: "Service"
    timeout = 30

    def do_GET(self) -> None:
        if self.path != "/report":
            return self._reply(HTTPStatus.NOT_FOUND, {"error": "GET takes /report"})
        self._reply(HTTPStatus.OK, torchweld.explain(self.server.embed.model).to_dict())

    def do_POST(self) -> None:
        if self.path != "/embed":
            return self._reply(HTTPStatus.NOT_FOUND, {"error": "POST takes /embed"})
        try:
            texts = self._read_texts()
        except ValueError as error:
            return self._reply(HTTPStatus.BAD_REQUEST, {"error": str(error)})
        try:
            self._reply(HTTPStatus.OK, {"embeddings": self.server.embed(texts)})
        except torchweld.StrictError as error:
            self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, {"error": str(error)})

    def _read_texts(self) -> list[str]:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 < length <= MAX_BODY_BYTES:
            raise ValueError(f"the body must have 1 to {MAX_BODY_BYTES} bytes")
        body = json.loads(self.rfile.read(length))
        texts = body.get("texts") if isinstance(body, dict) else None
        if not (isinstance(texts, list) and 0 < len(texts) <= MAX_TEXTS and all(type(text) is str for text in texts)):
            raise ValueError(f'"texts" must be a list of 1 to {MAX_TEXTS} strings')
        return texts

    def _reply(self, status: HTTPStatus, content: dict) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Service(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, embed: Embedder, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.embed = embed


def main() -> None:
    parser = argparse.ArgumentParser(description="Sentence embeddings over HTTP, on the loopback interface.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("torchweld").setLevel(logging.INFO)
    model = transformers.AutoModel.from_pretrained(options.model)
    embed = Embedder(model, transformers.AutoTokenizer.from_pretrained(options.model))
    with Service(embed, options.port) as service, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving on http://127.0.0.1:{service.server_port}", flush=True)
        service.serve_forever()


if __name__ == "__main__":
    main()
