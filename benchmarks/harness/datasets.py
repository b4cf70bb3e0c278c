"""Benchmark datasets in the ann-benchmarks HDF5 layout, built from Debian packages and models.

Usage: `python -m benchmarks.harness.datasets [NAME ...]`, after `apt-get update`.

Each file holds `train`, 2,000 held-out `test` rows and their 100 exact `neighbors`.
"""

import gzip
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

CACHE_DIRECTORY = Path(
    os.environ.get("LEVERET_BENCHMARK_CACHE", Path.home() / ".cache" / "vector-datasets")
)
QUERY_COUNT, GROUND_TRUTH_K = 2000, 100
METRIC_ALIASES = {"angular": "cosine", "normalized": "cosine", "ip": "dot"}


@dataclass
class Dataset:
    name: str
    metric: str
    train: np.ndarray
    test: np.ndarray
    ground_truth: np.ndarray

    @property
    def index_directory(self) -> Path:
        """The directory of cached indexes, shared by datasets with the same `train` rows."""
        return CACHE_DIRECTORY / "indexes" / BASE_DATASETS.get(self.name, self.name)

    def prepare_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` as the peers expect them: normalised if the metric is cosine."""
        if self.metric != "cosine":
            return rows
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)

    def take_subset(self, row_count: int | None, query_count: int) -> "Dataset":
        """Return the first `row_count` rows and `query_count` queries, with their ground truth."""
        train, test, ground_truth = (
            self.train[:row_count],
            self.test[:query_count],
            self.ground_truth[:query_count],
        )
        if len(train) < len(self.train):
            ground_truth = compute_ground_truth(
                train, test, self.metric.replace("cosine", "angular")
            )
        return Dataset(self.name, self.metric, train, test, ground_truth)

    def compute_recall(self, result_ids: np.ndarray, k: int) -> float:
        return compute_recall(
            np.asarray(result_ids)[:, :k], self.ground_truth[: len(result_ids), :k]
        )


def compute_recall(result_ids: np.ndarray, expected_ids: np.ndarray) -> float:
    """Return the fraction of `expected_ids` that occur in the same row of `result_ids`."""
    return float((result_ids[:, :, None] == expected_ids[:, None]).any(axis=1).mean())


def load_dataset(name: str) -> Dataset:
    """Load `name`: a key of DATASETS, built on first use, or an ann-benchmarks file's path."""
    path = ensure_dataset_file(name) if name in DATASETS else Path(name)
    with h5py.File(path) as file:
        metric = METRIC_ALIASES.get(file.attrs["distance"], file.attrs["distance"])
        train, test = (np.asarray(file[part], np.float32) for part in ("train", "test"))
        neighbors = file["neighbors"][:QUERY_COUNT]
        return Dataset(path.stem, metric, train, test[:QUERY_COUNT], neighbors)


def unpack_debian_packages(*packages: str) -> Path:
    """Unpack `packages` into the cache without installing them, and return its usr/share."""
    root = CACHE_DIRECTORY / "debian"
    root.mkdir(parents=True, exist_ok=True)
    for package in packages:
        if not any(root.glob(f"{package}_*.deb")):
            subprocess.run(["apt-get", "download", "-qq", package], cwd=root, check=True)
        subprocess.run(["dpkg", "-x", next(root.glob(f"{package}_*.deb")), root], check=True)
    return root / "usr" / "share"


def embed_texts(texts: list[str]) -> np.ndarray:
    """Return normalised, mean-pooled all-MiniLM-L6-v2 embeddings of the first 48 tokens."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repo = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(48)
    model = onnxruntime.InferenceSession(hf_hub_download(repo, "onnx/model_quantized.onnx"))
    tokens = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    lengths = np.array([len(t) for t in tokens])
    embeddings = np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        for batch in np.array_split(rows, -(-len(rows) // 32)):
            ids = np.array([tokens[row] for row in batch], np.int64)
            feed = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": 0 * ids,
            }
            embeddings[batch] = model.run(None, feed)[0].mean(axis=1)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def load_token_embeddings(repo: str) -> np.ndarray:
    """Return the word-embedding matrix of the Hugging Face model `repo`."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(repo, "model.safetensors"), "np") as weights:
        names = weights.keys()
        name = next(k for k in names if re.search(r"(word_embeddings|wte)\.weight$", k))
        return weights.get_tensor(name)


def read_wordnet_lines() -> list[str]:
    """Return one line per synset, in WordNet's database format. The gloss follows a `|`."""
    files = sorted((unpack_debian_packages("wordnet-base") / "wordnet").glob("data.*"))
    return [line for file in files for line in file.read_text().splitlines() if line[:1].isdigit()]


def read_gcide() -> str:
    """Return the full text of the GCIDE dictionary."""
    path = unpack_debian_packages("dict-gcide") / "dictd" / "gcide.dict.dz"
    return gzip.decompress(path.read_bytes()).decode("latin-1")


def embed_definitions() -> np.ndarray:
    """Return sentence embeddings of WordNet glosses and GCIDE dictionary paragraphs."""
    texts = [line.split("|", 1)[1].strip() for line in read_wordnet_lines()]
    for paragraph in read_gcide().split("\n\n"):
        words = re.sub(r"\[[^\]]*\]|\\[^\\]*\\|[{}]", " ", paragraph).split()
        if len(words) >= 6:
            texts.append(" ".join(words))
    return embed_texts(list(dict.fromkeys(texts)))


def read_words() -> list[str]:
    """Return the single words that head a WordNet synset."""
    lemmas = sorted({line.split()[4].lower() for line in read_wordnet_lines()})
    return [lemma for lemma in lemmas if lemma.isalpha()]


def embed_words() -> np.ndarray:
    words = np.random.default_rng(0).choice(read_words(), QUERY_COUNT, replace=False)
    return embed_texts(list(words))


def read_package_descriptions() -> list[str]:
    """Return the distinct one-line descriptions of the Debian packages that apt knows."""
    text = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, check=True).stdout
    return sorted(set(re.findall(r"^Description: (.+)", text.decode(), re.MULTILINE)))


def extract_sift_descriptors() -> np.ndarray:
    """Return SIFT descriptors of desktop photographs, using the largest file of each picture."""
    import cv2

    share_directory = unpack_debian_packages(
        "mate-backgrounds", "ukui-wallpapers", "plasma-workspace-wallpapers"
    )
    largest: dict[str, Path] = {}
    for file in sorted(
        share_directory.rglob("*.jpg"), key=lambda item: (item.stat().st_size, item)
    ):
        largest[re.sub(r"[/_]?\d+x\d+|images_dark|images|screenshot", "", str(file))] = file
    detector = cv2.SIFT_create(nfeatures=80_000, contrastThreshold=0.015)
    descriptors = [
        detector.detectAndCompute(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE), None)[1]
        for file in sorted(largest.values())
    ]
    return np.unique(
        np.concatenate([item for item in descriptors if item is not None]).astype(np.uint8), axis=0
    )


def read_fashion_mnist() -> np.ndarray:
    """Return Fashion-MNIST's training images (Zalando Research)."""
    file = (
        unpack_debian_packages("dataset-fashion-mnist")
        / "datasets/fashion-mnist/train-images-idx3-ubyte.gz"
    )
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=16).reshape(-1, 784)


def compute_ground_truth(train: np.ndarray, test: np.ndarray, metric: str) -> np.ndarray:
    """Return the exact GROUND_TRUTH_K nearest `train` rows of each query, computed in float64."""
    base = train.astype(np.float64)
    if metric == "angular":
        base /= np.linalg.norm(base, axis=1, keepdims=True)
    offset = (base * base).sum(axis=1) / 2 if metric == "euclidean" else 0.0
    blocks = []
    for queries in np.array_split(test.astype(np.float64), 20):
        cost = offset - queries @ base.T
        top_indices = np.argpartition(cost, GROUND_TRUTH_K, axis=1)[:, :GROUND_TRUTH_K]
        order = np.argsort(np.take_along_axis(cost, top_indices, 1), axis=1)
        blocks.append(np.take_along_axis(top_indices, order, 1))
    return np.concatenate(blocks)


def write_dataset(name: str, rows: np.ndarray, metric: str) -> None:
    rows = np.random.default_rng(1).permutation(rows).astype(np.float32)
    train, test = rows[QUERY_COUNT:], rows[:QUERY_COUNT]
    if name in BASE_DATASETS:
        train = load_dataset(BASE_DATASETS[name]).train
    ground_truth = compute_ground_truth(train, test, metric)
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with h5py.File(CACHE_DIRECTORY / f"{name}.part", "w") as file:
        file.attrs["distance"] = metric
        file["train"], file["test"], file["neighbors"] = train, test, ground_truth
    (CACHE_DIRECTORY / f"{name}.part").rename(CACHE_DIRECTORY / f"{name}.hdf5")
    print(name, train.shape, metric)


DATASETS = {
    "fashion-784": (read_fashion_mnist, "euclidean"),
    "sift-128": (extract_sift_descriptors, "euclidean"),
    "text-384": (embed_definitions, "angular"),
    "tokens-768": (lambda: load_token_embeddings("FacebookAI/xlm-roberta-base"), "angular"),
    "dot-768": (lambda: load_token_embeddings("google-bert/bert-base-multilingual-cased"), "ip"),
    "packages-384": (lambda: embed_texts(read_package_descriptions()), "angular"),
    "words-384": (embed_words, "angular"),
}
BASE_DATASETS = {"words-384": "text-384"}  # query set -> the dataset whose rows it searches
MAIN_DATASETS = tuple(DATASETS)[:4]


def ensure_dataset_file(name: str) -> Path:
    path = CACHE_DIRECTORY / f"{name}.hdf5"
    if not path.exists():
        make_rows, metric = DATASETS[name]
        write_dataset(name, make_rows(), metric)
    return path


if __name__ == "__main__":
    for dataset_name in sys.argv[1:] or DATASETS:
        ensure_dataset_file(dataset_name)
