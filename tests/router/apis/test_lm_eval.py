"""lm-eval scores a model through Baton as through transformers. Needs `pip install "lm-eval[api]" accelerate`."""

import json

import pytest

from tests.fleet import Fleet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("The capital of France is", ["Paris", "a potato", "Rome"]),
    ("Two plus two equals", ["four", "five", "twenty-two"]),
    ("Snow is cold, and fire is", ["hot", "purple", "très froid 🙂"]),
    ("A week has seven", ["days", "legs", "hours and a half"]),
    ("The opposite of up is", ["down", "seven", "日本"]),
    ("Bees make", ["honey", "cars", "spreadsheets"]),
]


def tasks(path):
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    shared["doc_to_text"] = "text"
    choice = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": 0}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "{{ endings[0] }}"}
    write["generation_kwargs"] = {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False}
    return [shared | choice, shared | write]


@pytest.mark.slow
def test_local_completions_scores_as_transformers_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    lm_eval = pytest.importorskip("lm_eval")
    path = tmp_path / "facts.jsonl"
    path.write_text("".join(json.dumps({"text": text, "endings": endings}) + "\n" for text, endings in FACTS))

    def evaluate(back_end, **arguments):
        return lm_eval.simple_evaluate(back_end, arguments, tasks(path), batch_size=4, device="cpu", bootstrap_iters=0)

    expected = evaluate("hf", pretrained=MODEL, dtype="float32")
    with Fleet(MODEL, tmp_path, dtype="float32", kv_cache_tokens=8192) as fleet:
        served = evaluate("local-completions", model=MODEL, base_url=f"{fleet.start().url}/v1/completions")

    def responses(result, task):
        return [response for sample in result["samples"][task] for response in sample["filtered_resps"]]

    logprobs, greedy = zip(*responses(served, "choose"), strict=True)
    expected_logprobs, expected_greedy = zip(*responses(expected, "choose"), strict=True)
    assert len(logprobs) == 18 and logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert greedy == expected_greedy and any(greedy)
    assert responses(served, "write") == responses(expected, "write")
    assert served["results"] == expected["results"]
