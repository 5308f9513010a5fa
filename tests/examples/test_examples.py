import json
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import anfold

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, framework="anfold"):
    """An example as a module, on either framework."""
    path, module = EXAMPLES / f"{name}.py", types.ModuleType(name)
    exec(compile(path.read_text(encoding="utf-8").replace("anfold", framework), path, "exec"), vars(module))
    return module


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        name, *arguments = command.split()
        if not status:
            example(name).main(arguments)
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match=str(status)):
            example(name).main(arguments)
        return capsys.readouterr().err

    return run


def figure(label, output):
    return float(re.search(rf"{label}: ([-+.e\d]+)", output)[1])


def download(model, name):
    try:
        return hf_hub_download(model, name)
    except LocalEntryNotFoundError:
        pytest.skip("Hugging Face cannot be reached")


def test_gpt_learns_a_text_saved_on_windows(run):
    Path("text.txt").write_text("abcdé\n" * 100, encoding="utf-8-sig", newline="\r\n")
    output = run("gpt text.txt --steps 300 --context 8 --batch 4 --width 32 --heads 2 --layers 1 --sample 60")
    assert "600 characters, 6 distinct" in output and figure("validation loss", output) < 0.5
    assert "abcdé" in output


def test_gcn_finds_classes_that_only_the_neighbours_show(run):
    nodes = np.arange(30)
    x = np.eye(3)[nodes % 3] * (nodes < 3)[:, None]
    parts = {"train_idx": nodes[3:9], "val_idx": nodes[9:15], "test_idx": nodes >= 15}
    np.savez("graph.npz", x=x, y=nodes % 3, edge_index=np.stack([nodes % 3, nodes]).astype(np.int32), **parts)
    assert figure("test accuracy", run("gcn graph.npz --epochs 40 --seeds 2")) == 100
    assert Image.open("gcn.png").format == "PNG"


def test_cartpole_lasts_longer_than_by_chance(run):
    assert figure("mean score", run("cartpole --updates 8 --episodes 16")) > 50  # a random policy scores 22
    assert Image.open("cartpole.png").format == "PNG"


def test_vae_describes_digits_better_than_independent_pixels(run):
    output = run("vae --epochs 15")
    assert figure("held-out loss", output) < figure("independent pixels", output) - 1
    assert Image.open("vae.png").format == "PNG"


def test_pinn_finds_an_exact_solution(run):
    x, t = np.linspace(-1, 1, 9)[:, None], np.linspace(0, 1, 7)[:, None]
    scipy.io.savemat("burgers.mat", {"x": x, "t": t, "usol": x / (1 + t.T)})
    assert figure("relative L2 error", run("pinn burgers.mat --iterations 60 --points 50 --layers 1")) < 0.05
    assert Image.open("pinn.png").format == "PNG"


@pytest.mark.parametrize("name", ["gpt", "gcn", "pinn", "finetune", "finetune_transformers"])
@pytest.mark.parametrize("contents", [None, b"", b"\xff\xfenot what it should be" * 20])
def test_unusable_input_is_named(run, name, contents):
    if contents is not None:
        Path("input").write_bytes(contents)
    assert re.search("error: .*input", run(f"{name} input", status=2))


def test_images_as_people_have_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    half = np.repeat([[0], [0], [255], [255]], 4, axis=1).astype(np.uint8)
    cases = {
        "grey.PNG": (Image.new("L", (9, 5), 7), {}, 7),
        "deep.png": (Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), {}, 128),
        "clear.png": (Image.new("RGBA", (5, 9), (9, 9, 9, 0)), {}, 255),
        "palette.gif": (Image.new("P", (4, 4), 0), {"transparency": 0}, 255),
        "print.tiff": (Image.new("CMYK", (4, 4), (0, 0, 0, 255)), {}, 0),
        "turned.png": (Image.fromarray(half), {"exif": exif}, half[::-1, :, None]),
    }
    for name, (image, options, expected) in cases.items():
        image.save(tmp_path / name, **options)
        np.testing.assert_array_equal(example("finetune").read_image(tmp_path / name, 4), np.full((4, 4, 3), expected))


def make_photos():
    rng = np.random.default_rng(0)
    for name, colour in (("red", (200, 0, 0)), ("blue", (0, 0, 200))):
        Path("photos", name, "more").mkdir(parents=True)
        for number in range(5):
            pixels = (rng.integers(0, 50, (40, 30 + number, 3)) + colour).astype(np.uint8)
            Image.fromarray(pixels).save(Path("photos", name, "more" * (number % 2), f"{number}.JPG"))
    Path("photos/empty").mkdir()
    Path("photos/.thumbnails").mkdir()
    Path("photos/.thumbnails/0.jpg").write_bytes(Path("photos/red/0.JPG").read_bytes())
    Path("photos/red/cut.jpg").write_bytes(Path("photos/red/0.JPG").read_bytes()[:700])
    for stray in ("README.txt", "red/Thumbs.db", "red/._0.JPG"):
        Path("photos", stray).write_text("not an image")
    anfold.manual_seed(0)
    anfold.save(example("finetune").ResNet18().state_dict(), "start.safetensors")


FINETUNE = "finetune photos --weights start.safetensors --size 32 --batch 4 --epochs 2"


def assert_finetuned(output):
    assert output.count("10 images in 2 classes") == output.count("held-out accuracy") == 1
    start, saved = anfold.load("start.safetensors"), anfold.load("finetuned.safetensors")
    assert saved["classes"] == ["blue", "red"] and saved["model"]["fc.weight"].shape == (2, 512)
    assert 0 < (saved["model"]["conv1.weight"] - start["conv1.weight"]).abs().max() < 0.01
    assert Image.open("finetune.png").format == "PNG"


def test_finetune_on_an_untidy_folder(run):
    make_photos()
    assert_finetuned(run(FINETUNE))


def test_finetune_under_mpiexec(run):
    make_photos()
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", "2"]
    command = [*mpiexec, sys.executable, EXAMPLES / "finetune.py", *FINETUNE.split()[1:]]
    assert_finetuned(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout)


def test_generate_with_its_cache_equals_pytorch_reading_the_whole_text(run):
    config = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 16, "vocab_size": 26, "eos_token_id": -1}
    words = [chr(ord("a") + number) for number in range(26)]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(26))), "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    peer, ids = example("generate", "torch").GPT2(config, 16).requires_grad_(False), [2]
    safetensors.torch.save_file({name: p.normal_() for name, p in peer.state_dict().items()}, "model.safetensors")
    for _ in range(12):
        ids.append(peer(torch.tensor(ids), torch.arange(len(ids)))[-1].argmax().item())
    assert run("generate c --model . --tokens 12 --top-k 1").split() == [words[number] for number in ids]
    assert "the model takes 16" in run("generate c --model . --tokens 16", status=2)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_transformers_model_is_fine_tuned_alike_with_and_without_jit(run, request, on_gpu):
    device = request.getfixturevalue("where") if on_gpu else "cpu"
    words = list("abcdefgh")
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(8))), "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    sizes = dict(n_embd=16, n_head=2, n_layer=1, n_positions=16, vocab_size=8, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained("tiny")
    Path("text.txt").write_text(" ".join(words * 10))
    command = f"finetune_transformers text.txt --model tiny --lr 0.01 --device {device}"
    traces = anfold.stats()["traces"]

    plain, jitted, _ = run(f"{command} --context 8").splitlines()
    assert anfold.stats()["traces"] > traces
    assert all(re.search(rf" on {device}.*: [.\d]+ ms per step", line) for line in (plain, jitted))
    if on_gpu and (simulator := request.getfixturevalue("gpu")):
        assert simulator.driver.calls["cuGraphLaunch"] + simulator.driver.lender.replays >= 18
    for label in ("first loss", "last loss"):
        assert figure(label, jitted) == pytest.approx(figure(label, plain), abs=1e-3)
    assert figure("last loss", jitted) < figure("first loss", jitted) / 2
    saved = transformers.AutoModelForCausalLM.from_pretrained("finetuned")
    assert saved(torch.arange(7)[None]).logits.argmax(-1).tolist() == [[1, 2, 3, 4, 5, 6, 7]]
    assert "the model takes 16" in run(f"{command} --context 17", status=2)


def test_pretrained_resnet_matches_pytorch(jit):
    path = download("timm/resnet18.a1_in1k", "model.safetensors")
    ours, theirs = example("finetune").ResNet18().eval(), example("finetune", "torch").ResNet18().eval()
    ours.load_state_dict(anfold.load(path))
    theirs.load_state_dict(safetensors.torch.load_file(path))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 96, 96, 3), np.uint8)
    with anfold.no_grad():
        logits = jit(ours)(anfold.tensor(pixels)).numpy()
    np.testing.assert_allclose(logits, theirs(torch.tensor(pixels)).detach(), rtol=0, atol=1e-3)


def test_pretrained_gpt2_matches_pytorch():
    paths = [download("distilbert/distilgpt2", name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    config, tokenizer = json.loads(Path(paths[0]).read_bytes()), Tokenizer.from_file(paths[1])
    ids = tokenizer.encode("Monday, Tuesday, Wednesday,").ids
    ours, theirs = (example("generate", name).GPT2(config, 8).requires_grad_(False) for name in ("anfold", "torch"))
    ours.load(anfold.load(paths[2]))
    theirs.load(safetensors.torch.load_file(paths[2]))
    expected = theirs(torch.tensor(ids), torch.arange(len(ids)))
    for model in (ours, anfold.jit(ours)):
        logits = model(anfold.tensor(ids), anfold.arange(len(ids)))
        np.testing.assert_allclose(logits.numpy(), expected, rtol=0, atol=1e-3)
    assert tokenizer.decode([logits[-1].argmax().item()]) == " Thursday"
