import contextlib
import random
import re

import pytest

from partrain.errors import InputError
from partrain.models.notation import parse_model
from partrain.ops.augmentation import Cutout, Flip, Shift, parse_augmentations
from partrain.shapes import Shape
from tests.kernels.random_cases import create_random_case

SHAPE = Shape(1, 28, 28)


def parse_text(text):
    return parse_model(text, SHAPE, class_count=10)


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("conv(6,5) sigmoid avgpool(2) dense(classes)", "conv(6,5) sigmoid avgpool(2) dense(10)"),
        (" Conv ( 6 , (5, 5) )\n\tReLU() ", "conv(6,5) relu"),
        ("conv(kernel=(3,1),maps=2,stride=1,pad=0,rate=1.0,init=he_uniform)", "conv(2,(3,1))"),
        ("conv(2,3,2,same)", "conv(2,3,stride=2,pad=same)"),
        ("dense(3,init=uniform(-5e-3,.095),bias=none)", "dense(3,bias=none,init=uniform(-0.005,0.095))"),
        ("leaky_relu elu swish", "leaky_relu(0.01) elu(1) swish(1)"),
        ("residual(relu residual(batchnorm)) maxpool(all)", "residual(relu residual(batchnorm)) maxpool(all)"),
    ],
)
def test_each_network_has_one_printed_form(written, printed):
    assert str(parse_text(written)) == printed


def test_the_printed_form_parses_to_the_same_network():
    for seed in range(200):
        case = create_random_case(seed)
        graph = parse_model(case.layers, case.shape)
        assert parse_model(str(graph), graph.input_shape) == graph


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected a keyword at the start, but found nothing."),
        ("rellu", "Unknown keyword 'rellu'. Did you mean relu?"),
        ("xyz", "Choose from: "),
        ("conv(6)", "requires its kernel"),
        ("conv(6,5", "Expected ',' or ')' after 'conv(6,5', but found nothing."),
        ("conv(6,5))", "found ')'"),
        ("conv(6,5), relu", "found ','"),
        ("conv(6,5,strides=2)", "conv has no argument 'strides'. Did you mean stride?"),
        ("conv(6,5,maps=2)", "conv is given its maps twice."),
        ("conv(0,5)", "an integer from 1 to 1,000,000"),
        ("conv(6,2.5)", "an integer from 1 to 128"),
        ("conv(6,5,pad=valid)", "same or fit or a size"),
        ("conv(6,5,rate=nan)", "a number of at least 0"),
        ("dense(3,init=uniform(1,0))", "lower bound above its upper bound"),
        ("dense(3,init=he)", "Unknown keyword 'he'"),
        ("dropout(1)", "at least 0 and below 1"),
        ("relu(2)", "relu takes no arguments"),
        ("residual()", "requires its layers"),
        ("__import__('os').getcwd()", "Unknown keyword '__import__'"),
        ("residual(conv(2,3))", "residual requires the shape of its shortcut, 1x28x28, but conv(2,3) produces 2x26x26"),
        ("conv(6,21) maxpool(2) relu conv(16,5)", "at least 5x5, but maxpool(2) produces 6x4x4"),
        ("maxpool(29)", "maxpool(29) requires an input of at least 29x29, but the data is 1x28x28"),
        ("conv(8,3,bias=none,2)", "a positional argument cannot follow a named one"),
        ("conv(4,1) conv(6,1,groups=4)", "multiples of 4"),
        ("concat(maxpool(2))", "requires inputs of one size"),
        ("maxpool(2,pad=2)", "at most half its size"),
    ],
)  # fmt: skip
def test_a_mistake_gets_a_message_that_names_it(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_text(text)


def test_classes_has_no_value_in_regression():
    with pytest.raises(InputError, match="not classes"):
        parse_model("dense(classes)", SHAPE)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (lambda n: "relu " * n, 1000),
        (lambda n: "residual(" * n + "relu" + ")" * n, 16),
        (lambda n: "relu".ljust(n), 60_000),
        (lambda n: f"dense({n})", 1_000_000),
        (lambda n: f"conv(1,{n},pad=same)", 128),
        (lambda n: f"conv(1,1,stride={n})", 128),
        (lambda n: f"conv(1,1,pad={n})", 128),
        (lambda n: f"maxpool(1,stride={n})", 8192),
    ],
)
def test_a_limit_is_allowed_and_one_more_is_refused(text, limit):
    parse_text(text(limit))
    with pytest.raises(InputError, match=f"{limit:,}"):
        parse_text(text(limit + 1))


def test_damaged_notation_is_parsed_or_refused_in_one_printable_line():
    rng = random.Random(0)
    junk = [*"(),= -.\n\0\x1bé²٣İ", "classes", "all", "residual(", "1e999", "inf", "9" * 5000, "0", "init=", "uniform"]
    texts, parsed = [create_random_case(seed).layers for seed in range(40)], 0
    for _ in range(4000):
        tokens = re.findall(r"[\w.]+|.", rng.choice(texts))
        for _ in range(rng.randint(1, 3)):
            index = rng.randint(0, len(tokens))
            tokens[index : index + rng.randint(0, 2)] = rng.choices(
                rng.choice((junk, tokens or junk)), k=rng.randint(0, 2)
            )
        with contextlib.suppress(InputError):
            parse_augmentations("shift" + "".join(tokens[1:]))
        try:
            graph = parse_text("".join(tokens))
        except InputError as error:
            assert str(error).isprintable()
        else:
            assert parse_text(str(graph)) == graph
            parsed += 1
    assert 100 < parsed < 3000


def test_augmentations_share_the_notation():
    assert parse_augmentations("shift(2) flip cutout((8,4))") == (
        Shift((2, 2), stream=-1),
        Flip(stream=-2),
        Cutout((8, 4), stream=-3),
    )
    assert parse_augmentations("None") == ()
    with pytest.raises(InputError, match="Did you mean flip"):
        parse_augmentations("flips")
