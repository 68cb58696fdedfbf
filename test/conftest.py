import pytest
import torch
from helpers import SMOLLM, tiny_model, tiny_tokenizer
from hypothesis import settings
from transformers import AutoModelForCausalLM, AutoTokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from threads, and lose much when the machine is busy.
torch.set_num_threads(1)


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(initializer_range=0.05).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def smollm_tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def smollm():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
