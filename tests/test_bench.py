"""`bench fwd` and `bench bwd`: CK's flags, line, counts and exit codes."""

import itertools
import json
import random
import re
import subprocess

import numpy as np
import pytest

from sdpa_graph.cli import main
from sdpa_graph.cli.bench import single
from sdpa_graph.cli.bench.case import make_case
from sdpa_graph.cli.bench.flags import FLAGS, BenchError, parse
from sdpa_graph.cli.bench.graphs import BenchGraph
from sdpa_graph.cli.bench.workload import Workload

SMALL = "-b=2 -h=2 -d=16 -s=20 -warmup=0 -repeat=1"
TIMES = r", [0-9.]+ ms, [0-9.]+ TFlops, [0-9.]+ GB/s"


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_GRAPH_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)

    def run(flags, direction="fwd"):
        words = flags.split() if isinstance(flags, str) else flags
        return main(["bench", direction, *SMALL.split(), *words]), *capsys.readouterr()

    return run


def case_of(flags, direction="fwd"):
    return make_case(direction, parse(direction, flags.split()), lambda message: None)


@pytest.mark.parametrize(
    ("direction", "flags", "line"),
    [
        (
            "fwd",
            "-d=128",
            "[fp16|batch|bhsd] b:2, h:2/2, s:20/20, d:128/128, scale_s:0.0883883, bias:n, p_drop:0, "
            "lse:0, qscale:n, mask:n, v:r",
        ),
        (
            "fwd",
            "--prec bf16 --iperm=false -h_k 1 --s_k -1 -d_v=8 -bias=e:1 -mask=b -lse=t -vlayout=c "
            "-p_drop=0.25 -q_eff_lens=3",
            "[bf16|batch|bshd-bhsd] b:2, h:2/1, s:20/20, d:16/8, scale_s:0.25, bias:e[1], p_drop:0.25, lse:1, "
            "qscale:n, mask:b(-1:0), v:c, q_eff:[3,3]",
        ),
        (
            "fwd",
            "-mode=1 -s=5,7 -s_k=9,3 -s_kpad=16 -s_qpad=5,8 -mask=xt:4 -bias=a -kname=1",
            "[fp16|group|bhsd] b:2, h:2/2, s:5/9(16), d:16/16, scale_s:0.25, bias:alibi, p_drop:0, lse:0, qscale:n, "
            "mask:t(2:1), v:r, q_logical:[5,7], q_padded:[5,8], k_logical:[9,3], k_padded:[16,16], host_numpy",
        ),
        (
            "bwd",
            "-scale=0.5 -bias=e -dbias=1 -deterministic=1 -mask=t:3,-1 -prec=fp32",
            "[fp32|batch|bhsd] b:2, h:2/2, s:20/20, d:16/16, scale:0.5, bias:e, dbias:1, p_drop:0, s_randval:0, "
            "deterministic:1, mask:t(3:-1)",
        ),
    ],
)
def test_prints_cks_line(bench, direction, flags, line):
    code, out, err = bench(flags, direction)
    assert (code, err) == (0, "") and re.fullmatch(re.escape(line) + TIMES + ", valid:y\n", out)
    assert re.fullmatch(re.escape(line) + TIMES + "\n", bench(flags + " -v=0 -timer=cpu", direction)[1])


def test_forward_is_the_default(bench, capsys):
    assert main(["bench", *SMALL.split()]) == 0 and "scale_s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spelling", "left", "right", "shift", "kept"),
    [
        ("0", 99, 99, 0, 0),
        *((spelling, 99, 0, 0, 0) for spelling in ("1", "t", "xt:0", "t:-1,0")),
        *((spelling, 99, 0, -4, 0) for spelling in ("2", "b", "xb:-1")),
        ("t:2,1", 3, 1, 0, 0),
        ("b:0,-1", 1, 99, -4, 0),
        ("xt:5", 3, 2, 0, 0),
        ("xb:4", 3, 1, -4, 0),
        ("g:3,2", 3, 1, 0, 0),
        ("t:1,0,2", 2, 0, 0, 2),
        ("b:1,1,3", 2, 1, -4, 3),
    ],
)
def test_flops_count_the_pairs_that_the_mask_leaves(spelling, left, right, shift, kept):
    grid = itertools.product(range(13), range(9))
    pairs = sum((i + shift - left < j or j < kept) and j <= i + shift + right for i, j in grid)
    flags = f"-b=2 -h=3 -d=5 -d_v=7 -s=13 -s_k=9 -mask={spelling}"
    assert case_of(flags).flop() == 2 * 3 * pairs * 2 * (5 + 7)
    assert case_of(flags, "bwd").flop() == 2 * 3 * pairs * (6 * 5 + 4 * 7)


def test_counts_follow_each_sequences_live_length():
    for flags in ("-s=9 -q_eff_lens=2,3 -kv_eff_lens=4,5", "-mode=1 -s=2,3 -s_k=4,5 -s_kpad=9"):
        case = case_of(f"-h=4 -h_k=2 -d=8 {flags}")
        assert (case.flop(), case.bytes_moved()) == (2 * 4 * (8 + 15) * 16, 2 * (4 * 5 + 2 * 9) * 16)
    assert case_of("-h=4 -d=8 -mode=1 -s=2,3 -s_k=4,5", "bwd").bytes_moved() == 4 * (2 * 2 * 14 * 16 + 4 * 5)


def test_group_mode_draws_the_key_lengths_that_are_not_given():
    flags = "-mode=1 -b=9 -s=7,100 -s_kpad=8,110"
    case = case_of(flags)
    drawn = case.kv.lengths[2:]
    assert case.q.lengths == (7, *[100] * 8) and case.kv.lengths[:2] == (7, 100) and case.kv.rows == (8, *[110] * 8)
    assert sum(drawn) == 700 and len(set(drawn)) > 1 and max(drawn) <= 110
    assert case == case_of(flags) and case_of(flags + " -seed=2").kv != case.kv


@pytest.mark.parametrize(
    ("flags", "code", "named"),
    [
        ("-nope=1", 255, "-nope"),
        ("-dbias=1", 255, "-dbias"),
        ("512", 255, "512"),
        ("--s", 255, "-s"),
        ("-s=1,,2", 255, "-s "),
        ("-b=0", 255, "-b "),
        ("-prec=fp64", 255, "-prec"),
        ("-mask=t:1", 255, "-mask"),
        ("-bias=e:3", 255, "-bias"),
        ("-lse=yes", 255, "-lse"),
        ("-scale_s=nan", 255, "-scale_s"),
        ("-h=6 -h_k=4", 254, "-h_k"),
        ("-q_eff_lens=21", 254, "-q_eff_lens"),
        ("-mode=1 -s_kpad=19", 254, "-s_kpad"),
        ("-p_drop=1", 254, "-p_drop"),
        ("-page_block_size=100", 254, "-page_block_size"),
        ("-num_splits=129", 254, "-num_splits"),
        ("-num_splits=2 -kv_eff_lens=3", 254, "padded"),
        ("-s_knew=4", 254, "KV-append"),
        ("-cache_batch_idx=1", 254, "KV-append"),
        ("-rotary_dim=16", 254, "rotary"),
        ("-prec=mxfp4", 254, "block-scale"),
        ("-prec=fp8 -qscale=bs", 254, "block-scale"),
        ("-squant=1", 254, "fp8"),
        ("-s=1000000000 -h=1000000", 254, "memory"),
        ("-json=1 -jsonfile=no/folder.json", 254, "no/folder.json"),
    ],
)
def test_bad_input_gets_one_line_and_cks_code(bench, flags, code, named):
    exit_code, _, err = bench(flags)
    assert exit_code == code and err.count("\n") == 1 and named in err


def test_help_lists_every_flag(bench):
    for direction, flags in FLAGS.items():
        code, out, _ = bench("-?", direction)
        assert code == 255 and all(f"-{name}=" in out for name in flags)


def test_a_case_with_no_kernel_is_not_supported_yet(bench, monkeypatch):
    monkeypatch.setenv("SDPA_GRAPH_ENGINE", "hopper")
    code, out, err = bench("")
    assert code == 254 and out.endswith("v:r, not supported yet\n") and err.count("\n") == 1


@pytest.mark.parametrize(
    "flags",
    [
        "-s_qpad=32",
        "-s=20,30",
        "-mode=1 -q_eff_lens=5",
        "-mode=1 -s_k=5,6",
        "-page_block_size=128 -p_drop=0.5",
        "-num_splits=2",
        "-pack_gqa=0",
    ],
)
def test_an_ignored_flag_gets_a_warning(bench, flags):
    code, _, err = bench(flags)
    assert code == 0 and re.fullmatch(rf"warning: .*{flags.split()[-1].partition('=')[0]}\b.* ignored.*\n", err)


@pytest.mark.parametrize(
    ("direction", "own"),
    [
        ("fwd", "io_layout seqlen_kpads scale_s lse vlayout"),
        ("bwd", "i_perm o_perm scale use_dbias deterministic mask"),
    ],
)
def test_json(bench, tmp_path, direction, own):
    assert bench("-json=1", direction)[0] == 0
    record = json.loads((tmp_path / f"fmha_{direction}.json").read_text())
    shared = "name prec mode batch nhead nhead_k seqlen_q seqlen_k hdim_q hdim_v bias p_drop verification perf"
    (perf,) = record["perf"]
    assert record.keys() >= {*shared.split(), *own.split()} and record["verification"] == "pass"
    assert perf["tflops"] == pytest.approx(case_of(SMALL, direction).flop() / 1e9 / perf["time"])


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    ("direction", "name"), [("fwd", "o"), ("fwd", "stats"), *(("bwd", x) for x in ("dq", "dk", "dv", "dbias"))]
)
def test_one_wrong_element_fails_the_check(bench, monkeypatch, tmp_path, direction, name, sampled):
    judge = Workload.judge

    def spoil_and_judge(workload, expected):
        values = workload.buffers[name].numpy().view(workload.layouts[name].dtype)
        values[-1] += 0.05
        workload.buffers[name].copy_from(values.view(np.uint8))
        return judge(workload, expected)

    monkeypatch.setattr(Workload, "judge", spoil_and_judge)
    monkeypatch.setattr(single, "_CHECKED_SCORES", 400 if sampled else 10**6)
    code, out, err = bench("-json=1 " + ("-lse=1" if direction == "fwd" else "-bias=e -dbias=1"), direction)
    assert code == 254 and out.endswith(", valid:n\n") and f"{name}[1, 1, 19, " in err and ("samples" in err) == sampled
    assert json.loads((tmp_path / f"fmha_{direction}.json").read_text())["verification"] == "fail"


def test_outputs_that_are_never_written_fail_the_check(bench, monkeypatch):
    monkeypatch.setattr(BenchGraph, "run", lambda graph: None)
    code, out, err = bench("")
    assert code == 254 and out.endswith(", valid:n\n") and "unwritten" in err


def drawn_flags(seed):
    """A legal command line that crosses the options."""
    draw = random.Random(seed)
    direction, flags = draw.choice(["fwd", "fwd", "bwd"]), {}

    def pick(**choices):
        flags.update({name: draw.choice(values) for name, values in choices.items()})

    def lengths(most):
        return ",".join(str(draw.choice([0, 1, draw.randint(1, most), most])) for _ in range(draw.randint(1, 3)))

    pick(prec=["fp16", "bf16", "fp32"], b=[1, 3], h=[3, 6], h_k=[-1, 1, 3], d=[8, 20, 64], d_v=[-1, 24], mode=[0, 1])
    pick(iperm=[0, 1], operm=[0, 1], bias=["n", "n", "e", "e:1", "e:2", "a"], init=["uf", "ui", "tf"])
    pick(
        mask=["0", "t", "b", "t:9,3", "b:4,35", "xb:6", "g:5,2", "b:3,0,2", "t:5,-1,4"],
        p_drop=[0, 0, 0.2],
        drop_prefs=[0, 1],
    )
    flags |= {"s": lengths(70), "s_k": lengths(150)} if flags["mode"] else {"s": 70, "s_k": draw.choice([0, 33, 150])}
    padded = draw.random() < 0.4
    if padded and flags["mode"]:
        flags |= {"s_qpad": "70,75", "s_kpad": 151}
    if direction == "bwd":
        pick(deterministic=[0, 1], dbias=[0, int(flags["bias"][0] == "e")])
    else:
        pick(
            vlayout=["r", "r", "c"],
            lse=[0, 1],
            logits_soft_cap=[0, 0, 3],
            init_sink=[0, 0, 0, 1],
            init=["uf", "ui", "tf", "nf", "ni"],
        )
        pick(page_block_size=[0, 0 if padded else 128])
        if padded and not flags["mode"]:
            flags |= {"q_eff_lens": lengths(70), "kv_eff_lens": flags["s_k"] // 2}
        if draw.random() < 0.2:
            pick(prec=["fp8", "fp8bf16", "fp8fp32"])
            flags |= draw.choice([{}, {"qscale": "pt", "init": 3}])
    return " ".join(f"-{name}={value}" for name, value in flags.items()), direction


def test_drawn_combinations_are_valid(bench):
    for seed in range(150):
        code, out, err = bench(*drawn_flags(seed))
        assert code == 0 and out.endswith("valid:y\n"), (*drawn_flags(seed), err)


@pytest.mark.parametrize("flags", ["-prec=fp8bf16 -mask=t -p_drop=0.9", "-prec=fp8 -init=3 -s_k=1"])
def test_a_right_result_at_the_end_of_fp8s_range_is_valid(bench, flags):
    code, out, err = bench(flags)
    assert code == 0 and out.endswith("valid:y\n"), err


ODD_VALUES = [
    *("", "0", "1", "-1", "2", "3", "128", "0.5", "-0.5", "1e30", "1e999", "nan", "t", "b", "e", "a:1", "fp8"),
    *("é", "\n", "1\n2", "٣", " 1", "1_0"),
    *("99999999999999999999999", "1073741824", "18446744073709551615", "1,2", "1,", ",", "0,0", "-1,-1"),
    *("t:", "t:1,2,3,4", "t:1,2,-3", "b:1073741824,1073741824,1073741824", "g:0,0", "g:-5,3", "xt:1", "e:", "=", "--"),
]


def fuzzed(draw, names):
    spellings = (["-{}={}"], ["--{}={}"], ["--{}", "{1}"], ["-{}={}"], ["-{}={}"], ["-{}={}"], ["{}={}"], ["-{}"])
    pairs = [(draw.choice(names), draw.choice(ODD_VALUES)) for _ in range(draw.randint(1, 3))]
    return [word.format(*pair) for pair in pairs for word in draw.choice(spellings)]


def test_fuzzed_flags_parse_or_are_refused():
    draw, accepted = random.Random(0), 0
    for _ in range(4000):
        direction = draw.choice(["fwd", "bwd"])
        try:
            make_case(direction, parse(direction, fuzzed(draw, [*FLAGS["fwd"], *FLAGS["bwd"]])), lambda message: None)
            accepted += 1
        except BenchError as error:
            assert "\n" not in str(error)
    assert accepted > 100


def test_fuzzed_command_lines_run_or_get_one_line(bench):
    draw, codes = random.Random(1), set()
    for _ in range(1500):
        direction = draw.choice(["fwd", "bwd"])
        words = fuzzed(draw, [name for name in FLAGS[direction] if name not in ("warmup", "repeat")])
        code, _, err = bench(words, direction)
        codes.add(code)
        assert sum(not line.startswith("warning: ") for line in err.splitlines()) == (code != 0), (words, err)
    assert codes == {0, 254, 255}


def test_wrappers_are_files_that_cks_scripts_find(bench, tmp_path):
    assert main(["bench", "wrappers", "build/bin"]) == main(["bench", "wrappers", "build/bin"]) == 0
    script = f'EXE="$(find . -name tile_example_fmha_bwd -type f | head -n 1)"; $EXE {SMALL} && $EXE -nope=1'
    result = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert result.returncode == 255 and re.search("dbias:0.*valid:y", result.stdout)
    real = tmp_path / "build/bin/tile_example_fmha_fwd"
    real.write_bytes(b"\x7fELF")
    assert main(["bench", "wrappers", "build/bin"]) == 255 and real.read_bytes() == b"\x7fELF"
