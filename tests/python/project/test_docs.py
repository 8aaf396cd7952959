"""Runs every code block of the docs, except the shell lines that NOT_RUN lists with a reason."""

import json
import os
import re
import shutil
import sys
import textwrap
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import pytest
import real_ggml
import torch
from checkpoints import answer, save
from cpp.toolchain import CC, CXX, FIRST_EXAMPLE_SIZES, numbers_in, require, run, shared
from doc_pages import PAGES
from made_up_profiles import profile_for
from safetensors.torch import load_file
from tensors import random_weight

import loadquant

ROOT = Path(__file__).parents[3]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SURROUNDINGS = Path(__file__).with_name("doc_surroundings")

# Shell lines, by how they start. The other lines of their block still run.
NOT_RUN = {
    r"(scripts/(demo|check|test|release|build_ptx\.py)|\.ci/(run|full))\b": "builds the project",
    r"scripts/install\b": "installs; tests/cpp runs it into a folder of its own",
    r"(\S*/)?(pip|pipx|uv|cargo) |(\S*/)?python3? -m pip ": "installs or builds",
    r"sudo apt-get |micromamba create ": "installs what the tests need; .ci/run does the same",
    r"(\w+=\S+ )?(\S*/)?(python3? )?benches/|loadquant bench\b": "a benchmark",
    r"python scripts/comfyui_catalogue ": "needs a ComfyUI checkout; tests/comfyui runs it",
    r"python scripts/transformers_catalogue ": "rewrites the library's data; tests/serving runs its parts",
    r"python scripts/engine_matchers ": "needs SGLang's source",
    r"bash -c .*run_vllm_tests": "installs vLLM; .ci/full does the same",
    r"python -m loadquant calibrate ": "takes a minute; tests/modules runs it on a small model",
    r"hf download |git clone ": "downloads; the tests put small models under the same names",
    r"vllm serve |python llama\.cpp/|llama-cli ": "runs another project's program",
    r"cmake -S llama\.cpp ": "builds another project; benches/ggml_engines.py does, and tests/cpp uses a small engine",
    r"cc quantize\.c ": "test_compiled builds and runs this example",
    r"cmake .*target/example|target/example/": "tests/cpp builds and runs this example",
}


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str


def read_blocks():
    for path in PAGES:
        text = path.read_text()
        for found in re.finditer(r"^ *```(.*?)\n(.*?)^ *```$", text, flags=re.DOTALL | re.MULTILINE):
            yield Block(path.name, text.count("\n", 0, found.start()) + 1, found[1], textwrap.dedent(found[2]))


BLOCKS = list(read_blocks())
TESTED_LANGUAGES = set()


def uses_modules(block):
    return block.language == "python" and ("LoadquantConfig" in block.code or "quantize_model" in block.code)


def tier_of(block):
    if uses_modules(block):
        return pytest.mark.slow  # It imports transformers, and times the formats on this machine.
    needs_compiler = block.language in ("c", "cpp", "cmake", "rust") or "stand_in.py" in block.code
    return pytest.mark.integration if needs_compiler else []


def each_block(*languages, where=bool):
    TESTED_LANGUAGES.update(languages)
    blocks = [block for block in BLOCKS if block.language in languages and where(block)]
    assert blocks, f"the docs have no block in {languages}"
    cases = [pytest.param(block, id=f"{block.page}:{block.line}", marks=tier_of(block)) for block in blocks]
    return pytest.mark.parametrize("block", cases)


def linears(names, blocks):
    layers = [f"blocks.{block}.{name}.weight" for block in range(blocks) for name in names]
    return {layer: random_weight(256, 256, seed=seed) for seed, layer in enumerate(layers)}


def model():
    return linears(["attn.qkv", "mlp.fc1", "mlp.fc2"], 2) | {"patch_in.weight": random_weight(256, 16)}


def nested(module, name):
    for part in reversed(name.split(".")):
        module = torch.nn.Sequential(OrderedDict({part: module}))
    return module


def write_llama(folder):
    state = {f"model.layers.0.mlp.{name}_proj.weight": random_weight(256, 256) for name in ["gate", "up", "down"]}
    folder.mkdir()
    save(folder / "model.safetensors", state)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}))


def write_saved_llama(source, folder, format):
    """Writes the same files as `save_pretrained`, without importing transformers."""
    mlp = torch.nn.ModuleDict(
        {f"{name}_proj": torch.nn.Linear(256, 256, bias=False) for name in ["gate", "up", "down"]}
    )
    module = nested(mlp, "model.layers.0.mlp").bfloat16()
    module.load_state_dict(load_file(source / "model.safetensors"))
    loadquant.quantize_model(module, format=format, target="none")
    shutil.copytree(source, folder)
    save(folder / "model.safetensors", module.state_dict())


def write_gguf_sources(folder):
    flux = {f"double_blocks.0.img_attn.{name}.weight": random_weight(256, 256) for name in ["qkv", "proj"]}
    flux |= {"double_blocks.0.img_attn.norm.key_norm.scale": torch.ones(128), "img_in.weight": random_weight(256, 64)}
    save(folder / "flux.safetensors", flux)
    loadquant.convert(folder / "flux.safetensors", folder / "flux-Q8_0.gguf")
    llama = {f"blk.0.{name}.weight": random_weight(256, 256) for name in ["attn_q", "ffn_down"]}
    real_ggml.write_gguf(folder / "model-bf16.gguf", llama, "llama")
    sums = {f"{key}.in_sum2": torch.ones(1, 256) for key in llama}
    real_ggml.write_gguf(folder / "imatrix.gguf", sums | {f"{key}.counts": torch.ones(1, 1) for key in llama})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder of small models, under the names that the docs use."""
    folder = tmp_path_factory.mktemp("models")
    save(folder / "model.safetensors", model())
    profile_for(folder / "model.profile.safetensors", model())
    write_llama(folder / "SmolLM2-135M-Instruct")
    write_gguf_sources(folder)
    return folder


@pytest.fixture
def folder(models, tmp_path, monkeypatch, command):
    """The working folder, with a copy of the models."""
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{command.parent}{os.pathsep}{Path(sys.executable).parent}", prepend=os.pathsep)
    return tmp_path


def shell_lines(block):
    lines = block.code.replace("\\\n", "").splitlines()
    return [line for line in lines if line.strip() and not line.startswith("#")]


def runnable_lines(block):
    return [line for line in shell_lines(block) if not any(re.match(start, line) for start in NOT_RUN)]


@each_block("sh", where=runnable_lines)
def test_shell(block, folder):
    if "SmolLM2-w4a8" in block.code:
        for format in ["w4a8", "int8"]:
            write_saved_llama(folder / "SmolLM2-135M-Instruct", folder / f"SmolLM2-{format}", format)
    for line in runnable_lines(block):
        # Nothing else is started unseen: a line that installs something must not run by accident.
        assert re.match(r"(\w+=\S+ )*(loadquant|python tests/cuda/stand_in\.py) ", line), f"not in NOT_RUN: {line}"
        assert run("bash", "-c", line), f"no output from {line}"


def test_no_exception_is_stale():
    lines = [line for block in BLOCKS if block.language == "sh" for line in shell_lines(block)]
    assert [start for start in NOT_RUN if not any(re.match(start, line) for line in lines)] == []


def flags_in(text):
    return set(re.findall(r"--[\w-]+", text))


@each_block("")
def test_synopsis(block, command):
    """A block with no language is the command's usage. Its subcommands and flags must exist."""
    for line in block.code.splitlines():
        assert line.startswith("loadquant "), "give this block a language"
        subcommands = re.match(r"loadquant (\w+(?: \| \w+)*)", line)[1].split(" | ")
        for subcommand in subcommands:
            usage = run(command, subcommand, "--help")
            assert subcommand in usage and flags_in(line) <= flags_in(usage)


def collect_module_reports(monkeypatch, reports):
    from loadquant._torch._model import Conversion

    finish = Conversion.finish
    monkeypatch.setattr(Conversion, "finish", lambda self: reports.append(finish(self)) or reports[-1])


@pytest.fixture
def names(block, folder, monkeypatch, tmp_path_factory, request):
    """The names that the Python blocks leave to the reader. `reports` collects the report of each conversion."""
    reports = []

    def collecting(function):
        return lambda *arguments, **options: reports.append(function(*arguments, **options)) or reports[-1]

    for name in ["quantize_state_dict", "convert"]:
        monkeypatch.setattr(loadquant, name, collecting(getattr(loadquant, name)))
    if SMOLLM in block.code:
        # `from_pretrained` prefers a folder of this name to the hub.
        (folder / SMOLLM).parent.mkdir()
        (folder / SMOLLM).symlink_to(request.getfixturevalue("smollm_folder"))
    if uses_modules(block):
        # The blocks share the cache of timings.
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "docs-cache"))
        collect_module_reports(monkeypatch, reports)
        monkeypatch.setattr("loadquant._torch._calibration._language.SAMPLED_TOKENS", 12)
    dist = torch.distributed
    if "dist." in block.code:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.FileStore(str(folder / "ranks"), 1), rank=0, world_size=1)
    yield {
        "reports": reports,
        "loadquant": loadquant,
        "torch": torch,
        "dist": dist,
        "sd": model(),
        "model": nested(torch.nn.Linear(256, 256), "blocks.0.fc"),
        "loras": {"blocks.0.mlp.fc1.weight": (random_weight(256, 4), random_weight(4, 256))},
        "shard": load_file("SmolLM2-135M-Instruct/model.safetensors"),
        "is_split_by_columns": lambda name: "down_proj" in name,
    }
    if dist.is_initialized():
        dist.destroy_process_group()


def sizes_in(report):
    """Returns the numbers in a report's first line, which has the layers and the sizes."""
    return numbers_in(report.splitlines()[0])


def shown_after(block):
    """Returns the sample output that follows a block, or None."""
    return next((it.code for it in BLOCKS[BLOCKS.index(block) + 1 :][:1] if it.language == "text"), None)


@each_block("python")
def test_python(block, names, capsys):
    reports = names.pop("reports")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # `from_pretrained` repeats a report's warnings.
        exec(compile("\n" * block.line + block.code, block.page, "exec"), names)
    if "calibration=" in block.code:
        del reports[0]  # Calibration has a load of its own, which is not quantized if it fits.
    assert reports and all(report.converted for report in reports)
    assert not any("over-budget" in report.warning_codes for report in reports)
    if shown := shown_after(block):
        printed = capsys.readouterr().out
        assert sizes_in(printed) == sizes_in(shown)
        # The last line is generated text. Only its start is the same on every CPU.
        assert printed.splitlines()[-1][:30] == shown.splitlines()[-1][:30]


@pytest.mark.integration
@each_block("sh", where=shown_after)
def test_shell_output(block, smollm_folder, folder):
    name = Path(SMOLLM).name
    shutil.rmtree(name)
    Path(name).symlink_to(smollm_folder)
    assert sizes_in(run("bash", "-c", block.code)) == sizes_in(shown_after(block))


@each_block("json")
def test_recipe(block, folder):
    Path("my-model.json").write_text(block.code)
    plan = answer("plan", "model.safetensors", "--recipe", "my-model.json", "--target", "sm_120")
    assert plan["recipe"] == json.loads(block.code)["name"] and plan["converted"] > 0


def surrounded(block):
    """Puts a fragment into the program in doc_surroundings whose `FRAGMENT: text` line quotes it."""
    for path in SURROUNDINGS.glob(f"*.{block.language}"):
        program = path.read_text()
        slot = re.search(r"/\* FRAGMENT: (.*) \*/", program)
        if slot[1] in block.code:
            # Includes and functions go before `main`.
            outer = "\n".join(line for line in block.code.splitlines() if line.startswith(("#include", "static ")))
            inner = "\n".join(line for line in block.code.splitlines() if line not in outer.splitlines())
            return program.replace("int main(", f"{outer}\nint main(").replace(slot[0], inner)
    assert "int main(" in block.code, f"a fragment needs a program in {SURROUNDINGS}"
    return block.code


@each_block("c", "cpp")
def test_compiled(block, library, tmp_path):
    save(tmp_path / "model.safetensors", {"a.weight": random_weight(8, 256)})
    source = tmp_path / f"example.{block.language}"
    source.write_text(surrounded(block))
    compiler = [CC, "-std=c11"] if block.language == "c" else [CXX, "-std=c++17"]
    flags = ["-Wall", "-Werror", "-fsanitize=address", "-I", ROOT / "include", "-I", ROOT / "tests/c"]
    run(*compiler, *flags, source, "-o", tmp_path / "example", *shared(library))
    run(tmp_path / "example", cwd=tmp_path)


@each_block("rust")
def test_rust(block, library, tmp_path):
    crate = library.with_name("libloadquant.rlib")
    require(shutil.which("rustc") and crate.exists(), f"rustc, and {crate}")
    (tmp_path / "example.rs").write_text(block.code)
    flags = ["--edition=2024", "-Dwarnings", "--extern", f"loadquant={crate}", "-L", library.with_name("deps")]
    run("rustc", *flags, tmp_path / "example.rs", "-o", tmp_path / "example")
    run(tmp_path / "example")


@each_block("cmake")
def test_cmake(block, library, tmp_path):
    require(shutil.which("cmake"), "cmake")
    run(ROOT / "scripts/install", tmp_path / "prefix", LOADQUANT_LIBRARY=library)
    shutil.copy(ROOT / "examples/first.c", tmp_path)
    start = "cmake_minimum_required(VERSION 3.19)\nproject(engine C)\nadd_executable(engine first.c)\n"
    if "loadquant::ggml" in block.code:
        require(real_ggml.LIBRARY.exists(), real_ggml.LIBRARY)
        start += f"include_directories({real_ggml.LIBRARY.parents[1]}/include prefix/include)\n"
        start += f"target_link_libraries(engine PRIVATE {real_ggml.LIBRARY})\n"
    (tmp_path / "CMakeLists.txt").write_text(start + block.code)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    run("cmake", "--build", tmp_path / "build")
    assert numbers_in(run(tmp_path / "build/engine")) == FIRST_EXAMPLE_SIZES


def test_no_block_escapes():
    assert [block[:3] for block in BLOCKS if block.language not in {*TESTED_LANGUAGES, "text"}] == []
    # A text block is the output of the block before it.
    assert all(before.language in ("python", "sh") for before in BLOCKS if shown_after(before))
    assert sum(len(re.findall("```|~~~", page.read_text())) for page in PAGES) == 2 * len(BLOCKS) > 0
