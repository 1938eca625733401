"""The tarball runs wherever it is unpacked, with only the host's C and C++ runtimes."""

import re
import shutil
from pathlib import Path

from tests.support.command import ROOT, run
from tests.support.demo import WHO, answer_to

RUNTIME = re.compile(r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s|nss_\w+)\.so.*|ld-linux.*")


def ask(package, *options):
    words = [package / "bin" / "tandem", "generate", package / "models" / "demo", "-p", WHO]
    return [*words, "--device", "cpu", "--json", *options]


def tracing(folder):
    return {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(folder / "trace")}


def libraries_by_process(folder):
    """From the loader's traces: for each process, the last program in it and what that loaded."""
    for trace in folder.glob("trace.*"):
        programs = re.findall(r"initialize program: (.*)", text := trace.read_text())
        if programs:
            own = re.split(r"transferring control: .*", text)[-2:]
            files = re.findall(r"calling init: (.*)", "".join(own))
            yield Path(programs[-1]).name, [Path(file) for file in files]


def test_it_is_small_and_carries_its_licences(tarball, package):
    assert tarball.stat().st_size < 50 << 20
    assert (package / "LICENSE").is_file()
    sources = (package / "licences" / "SOURCES").read_text()
    for name in ("openmpi", "pmix", "curl", "hwloc"):
        listed = re.search(rf"^(\S+): apt-get source {name}=", sources, re.MULTILINE)
        assert (package / "licences" / listed[1]).stat().st_size > 0


def test_two_ranks_load_only_the_package(package, tmp_path):
    env = tracing(tmp_path) | {"OPAL_PREFIX": "/opt/another-mpi"}
    answer = run(ask(package, "-tp", 2), env=env).json()
    assert (answer["text"], len(answer["ranks"])) == (answer_to(WHO), 2)

    ours = [pair for pair in libraries_by_process(tmp_path) if pair[0] in ("tandem", "mpirun")]
    assert {name for name, _ in ours} == {"tandem", "mpirun"}
    # The library that keeps mpirun on loopback comes from tandem's own memory.
    files = {
        file
        for name, loaded in ours
        for file in loaded
        if not (name == "mpirun" and file.match("/proc/*/fd/*"))
    }
    assert any(file.name == "mca_pml_ob1.so" for file in files)
    foreign = {file for file in files if not file.is_relative_to(package)}
    assert not {file for file in foreign if not RUNTIME.fullmatch(file.name)}


def test_it_runs_through_a_link_on_a_host_without_ssh(package, tmp_path):
    (tmp_path / "readlink").symlink_to(shutil.which("readlink"))
    (tmp_path / "other-name").symlink_to(package / "bin" / "tandem")
    words = [tmp_path / "other-name", *ask(package)[1:]]
    env = {"PATH": str(tmp_path)}
    assert run([*words, "-tp", 2], env=env).json()["text"] == answer_to(WHO)


def test_another_host_uses_the_package_and_ssh_does_not(hosts, package, tmp_path):
    # As ssh would: the PATH there has no package on it.
    agent = tmp_path / "agent"
    agent.write_text(
        f'#!/bin/sh\nenv > {tmp_path}/seen\necho "$*" > {tmp_path}/command\n'
        f'PATH=/usr/sbin:/usr/bin exec {hosts.folder}/agent "$@"\n'
    )
    agent.chmod(0o755)
    env = {"OMPI_MCA_plm_rsh_agent": str(agent)}
    answer = run(hosts.on("a", *ask(package, "--hosts", "a,b", "-tp", 2)), env=env).json()
    assert answer["text"] == answer_to(WHO)
    assert [rank["host"] for rank in answer["ranks"]] == ["a", "b"]
    command = (tmp_path / "command").read_text()
    assert f"{package}/bin/orted" in command and "LD_LIBRARY_PATH" not in command
    assert not re.search(f"^LD_.*{package}", (tmp_path / "seen").read_text(), re.MULTILINE)


def test_an_architecture_that_cannot_apply_is_refused(tmp_path):
    for options in (["--arch", "75"], ["--arch", "H100"], ["--arch", "90", "--from", tmp_path]):
        result = run([ROOT / "scripts" / "package", *options])
        assert result.status == 2 and "--arch" in result.stderr, result


def test_a_folder_with_no_build_is_refused(tmp_path):
    result = run([ROOT / "scripts" / "package", "--from", tmp_path])
    assert result.status == 1 and "bin/tandem is missing" in result.stderr, result
