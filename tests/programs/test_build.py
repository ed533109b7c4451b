"""Building, caching and loading the extension. None of this needs a GPU."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import moe_comm
from moe_comm import MoECommError, cli
from moe_comm.transports.nvshmem import build

ARCHS = (80, 89), (90, 100), (120,)  # Those for which the sources have the same code.


def toolchain():
    with suppress(moe_comm.MoECommError):
        return build.find_nvcc(), build.find_nvshmem()


needs_nvcc = pytest.mark.skipif(not toolchain(), reason="needs nvcc and the NVSHMEM wheel")


@pytest.fixture
def unoptimised(monkeypatch):
    """For builds that never run. nvcc can leave device code unoptimised from 12.9 on."""
    usage = subprocess.run([build.find_nvcc(), "--help"], capture_output=True, text=True).stdout
    device = " --Ofast-compile=max" * ("--Ofast-compile" in usage)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-Xcompiler=-O0{device}")


@needs_nvcc
@pytest.mark.parametrize("module", [build.CORE, build.NETWORK], ids=["core", "network"])
def test_cuda(module, tmp_path):
    """Device code alone: host code takes far longer, and is the same for every architecture."""
    folders = module.headers, build.find_nvshmem() / "include"
    flags = "-std=c++17", *module.flags, *(f"-I{folder}" for folder in folders)
    names = [name for name in module.sources if name.endswith(".cu") and name != "runtime.cu"]

    def nvcc(*args):
        subprocess.run([build.find_nvcc(), *args], check=True, timeout=300)

    for name, archs in product(names, ARCHS):
        ptx, output = tmp_path / f"{name}.ptx", tmp_path / f"{name}.cubin"
        nvcc(f"-arch=sm_{archs[0]}", "-ptx", *flags, module.headers / name, "-o", ptx)
        for arch in archs:
            nvcc(f"-arch=sm_{arch}", "-cubin", *module.flags, ptx, "-o", output)
            assert f"-arch sm_{arch} ".encode() in (cubin := output.read_bytes())
            # A bulk load must not be a call into the driver. Later NVSHMEMs' puts have one.
            assert module is build.NETWORK or b"__cuda_syscall" not in cubin, (name, arch)


@needs_nvcc
@pytest.mark.usefixtures("unoptimised")
def test_builds_survive_a_kill_happen_once_and_serve_only_their_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_COMM_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;9.0+PTX")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-m", "moe_comm", "build"]
    killed = subprocess.Popen(command, start_new_session=True, **pipes)
    while not list(tmp_path.glob("*core*.part-*")):
        assert killed.poll() is None, killed.communicate()[0]
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    assert "TORCH_CUDA_ARCH_LIST has [7.5]" in killed.communicate()[0]

    script = (
        "import logging; logging.basicConfig(level='INFO');"
        "from moe_comm.transports.nvshmem import build; print(build.load(90).world())"
    )
    part = next(tmp_path.glob("*core*.part-*"))
    another_hosts = part.with_name(part.name.replace(".part-", ".part-another-"))
    another_hosts.mkdir()
    ranks = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    outputs = [rank.communicate(timeout=400)[0] for rank in ranks]
    assert [output.splitlines()[-1] for output in outputs] == ["None"] * 2, outputs
    assert sum("compiling its extension" in output for output in outputs) == 1
    assert cli.main(["build"]) == 0
    another_hosts.rmdir()  # It is still there.
    assert len(list(tmp_path.glob("*sm90*.so"))) == 2 and not list(tmp_path.glob("*.part-*"))

    # A full cache needs no compiler, and a library under another's name is refused.
    monkeypatch.setattr(build, "find_nvcc", None)
    library = build.build(90)
    shutil.copy(library, str(library).replace("sm90", "sm100"))
    with pytest.raises(MoECommError, match="built for sm_90, and this GPU is sm_100"):
        build._import(100, build.CORE)
    Path(str(library).replace("sm90", "sm80")).write_text("half a library")
    with pytest.raises(MoECommError, match=r"cannot be loaded.*Delete"):
        build._import(80, build.CORE)


def test_another_nvshmem_gets_its_own_build_or_is_named(tmp_path, monkeypatch):
    def name(version, library):
        for path, text in ("include/version.h", version), ("lib/libnvshmem_host.so.3", library):
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)
        return build._name(build.CORE, 90, tmp_path)

    assert len({name("3.4.5", "cu12"), name("3.5.0", "cu12"), name("3.4.5", "for cu13")}) == 3
    native = SimpleNamespace(built_version=lambda: (3, 4, 5), loaded_version=lambda: (3, 9, 0))
    monkeypatch.setattr(build, "_import", lambda *_: native)
    monkeypatch.setattr(build, "loaded", {})
    with pytest.raises(MoECommError, match=r"3\.4\.5.*3\.9\.0"):
        build.load(90)


@needs_nvcc
def test_a_failed_build_has_a_remedy_and_caches_nothing(tmp_path, monkeypatch):
    def fails(arch, remedy):
        with pytest.raises(MoECommError, match=remedy) as error:
            build.build(arch)
        assert "\n" not in str(error.value) and not list(tmp_path.glob("*.so"))

    monkeypatch.setenv("MOE_COMM_CACHE", str(tmp_path))
    fails(13, r"compute_13.*toolkit that knows this GPU.*whole output is in")
    monkeypatch.setenv("CUDA_HOME", str(build.find_nvcc().parent.parent))
    monkeypatch.setenv("PATH", str(tmp_path))
    fails(90, r"Install g\+\+")
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)
        fails(90, "nvcc was not found. Install moe_comm with its cu13 extra")
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_COMM_CACHE", str(tmp_path / "file" / "cache"))
    fails(90, r"Set MOE_COMM_CACHE.*moe-comm build --arch 9\.0")


@pytest.mark.parametrize(
    ("words", "variable", "expected"),
    [
        (["10.0", "9.0"], "8.0", [90, 100]),
        (None, "7.0 8.6;9.0a;12.0+PTX;", [86, 90, 120]),
        (None, "Ampere;Hopper+PTX", [80, 86, 90]),
        (["sm90"], "", "--arch has 'sm90'"),
        (["7.5", "9.0"], "", "needs 8.0 or later"),
        (None, "", "Pass --arch"),
    ],
)
def test_architectures(words, variable, expected, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", variable)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    if isinstance(expected, list):
        assert cli.build.wanted(words) == expected
    else:
        with pytest.raises(MoECommError, match=expected):
            cli.build.wanted(words)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_nvshmems_exit_is_an_exception_within_our_calls_alone(binding, tmp_path):
    library = "#include <cstdlib>\nvoid fault(int status) { if (status) exit(status); }"
    program = """
        #include <cstdio>
        #include <stdexcept>
        #include "exits.h"
        void fault(int);
        int main() {
          for (int status : {0, -1, 0}) try {
            moe_comm::without_exit([=] { fault(status); }), puts("returned");
          } catch (const std::runtime_error&) { puts("threw"); }
          fault(7);
        }"""
    sources, fake = build.CORE.headers, tmp_path / "libnvshmem_fake.so"
    for text, flags in (
        (library, ["-shared", "-fPIC", f"-Wl,-z,relro,-z,{binding}", "-o", fake]),
        (program, [sources / "exits.cpp", "-xnone", fake, f"-I{sources}", "-o", tmp_path / "run"]),
    ):
        subprocess.run(["g++", "-O2", "-xc++", "-", *flags], input=text.encode(), check=True)
    done = subprocess.run([tmp_path / "run"], capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.returncode) == (["returned", "threw", "threw"], 7)
