"""What counts as a change of the user's code and data, and what does not."""

import collections
import datetime
import decimal
import io
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import cloudpickle
import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rpgrad
from rpgrad.compilation import programs
from rpgrad.fingerprint.comparison import Outcome
from rpgrad.fingerprint.redaction import find_secrets, redact_json
from rpgrad.runs.identity import Identity
from rpgrad.runs.sweep.jobs import FingerprintJob
from rpgrad.training.settings import Settings

SOURCE = """
import dataclasses, functools, itertools, logging, threading
import gymnasium as gym
import numpy as np

PRICE = 3
CONFIG = {"cost": 2, "steps": 1000, "calls": 0}
UNUSED = 1
STEP_COUNT, VISITS, HISTORY, IDS = 0, np.zeros(2), [], itertools.count()
LOCK, log = threading.Lock(), logging.getLogger(__name__)

@dataclasses.dataclass
class Limits:
    stock: int = 5

LIMITS = Limits()

@functools.cache
def get_tax(rate=0.2):
    return rate if "vat" in {"vat", "duty", "levy"} else 0

class Shop(gym.Env):
    '''A shop.'''
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    instance_count, seeds, margin = 0, [], 1.5

    def __init__(self, discount=0.0):
        type(self).instance_count += 1
        self.set_discount(discount)

    def set_discount(self, discount):
        self.discount = discount

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.stock = LIMITS.stock
        return 0, {}

    def step(self, action):
        global STEP_COUNT
        with LOCK:
            STEP_COUNT += 1
        CONFIG["calls"] += 1
        VISITS[action] += 1
        HISTORY.append(next(IDS))
        log.debug("step")
        self.stock -= action
        return 0, self.margin * action * (PRICE - CONFIG["cost"] - get_tax()) - self.discount, False, False, {}
"""


def execute_source(source):
    namespace = {"__name__": "shop"}
    exec(compile(source, "shop.py", "exec"), namespace)
    return namespace


def compare_identities(first, second):
    return first.fingerprint.compare(second.fingerprint).outcome


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("PRICE = 3", "PRICE = 4", Outcome.CHANGED),
        ('"cost": 2', '"cost": 1', Outcome.CHANGED),
        ("stock: int = 5", "stock: int = 6", Outcome.CHANGED),
        ("rate=0.2", "rate=0.3", Outcome.CHANGED),
        ("1.5", "2.5", Outcome.CHANGED),
        ("- self.discount", "+ self.discount", Outcome.CHANGED),
        ("    def step", "    def action_masks(self): return [1, 0]\n    def step", Outcome.CHANGED),
        ("UNUSED = 1", "UNUSED = 2\n\n\ndef plot(): pass", Outcome.SAME),
        ('"steps": 1000', '"steps": 2000', Outcome.SAME),
        ("'''A shop.'''", "'''A store.'''  # a comment", Outcome.SAME),
        ("        global STEP_COUNT", "        '''Sell.'''\n        global STEP_COUNT", Outcome.SAME),
        ("self.discount = discount", "self.discount = (\n            discount\n        )", Outcome.SAME),
        ("threading.Lock()", "iter([1])", Outcome.UNKNOWN),
    ],
)
def test_edit_of_the_source_has_the_expected_outcome(old, new, expected):
    assert old in SOURCE
    original, edited = (Identity(execute_source(source)["Shop"], {}) for source in (SOURCE, SOURCE.replace(old, new)))
    assert compare_identities(original, edited) is expected


@pytest.mark.parametrize("form", ["class", "object", "wrapped object", "closure"])
def test_running_an_env_is_no_change(form):
    shop_class = execute_source(SOURCE)["Shop"]
    env = gym.wrappers.TimeLimit(shop_class(), 10) if form == "wrapped object" else shop_class()
    env.reset(seed=0)
    definition = {"class": shop_class, "closure": lambda: env}.get(form, env)
    original = Identity(definition, {})
    shop_class(), env.reset(seed=1), env.step(1)
    assert compare_identities(original, Identity(definition, {})) is Outcome.SAME
    env.unwrapped.set_discount(0.5)
    assert compare_identities(original, Identity(definition, {})) is (
        Outcome.SAME if form == "class" else Outcome.CHANGED
    )


def test_env_behind_a_registered_id_is_part_of_the_fingerprint(monkeypatch):
    identities = []
    for price in (3, 3, 4):
        shop_class = execute_source(SOURCE.replace("PRICE = 3", f"PRICE = {price}"))["Shop"]
        monkeypatch.setitem(gym.registry, "Shop-v0", gym.envs.registration.EnvSpec("Shop-v0", shop_class))
        vector_env = gym.make_vec("Shop-v0", 2, "sync")
        vector_env.reset()
        identities.append([Identity(env, {}) for env in ("Shop-v0", lambda: gym.make("Shop-v0"), vector_env)])
    for first, equal, other in zip(*identities, strict=True):
        assert (compare_identities(first, equal), compare_identities(first, other)) == (Outcome.SAME, Outcome.CHANGED)


def test_another_process_and_directory_give_the_same_fingerprint(tmp_path, monkeypatch):
    source = SOURCE + textwrap.dedent("""
        from pathlib import Path
        ROOT = Path(__file__).parent
        def make():
            import helper
            return Shop(float((ROOT / "discount.txt").read_text()) * helper.FACTOR)
    """)
    script = "from rpgrad.runs.identity import Identity; print(Identity('moved_shop:make', {}).fingerprint.parts)"
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        for filename, text in {
            "moved_shop.py": source,
            "discount.txt": "1",
            "helper.py": f"FACTOR = 2 # {name}",
        }.items():
            (tmp_path / name / filename).write_text(text)
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "first", env=environment, text=True)
    monkeypatch.chdir(tmp_path / "second")
    monkeypatch.syspath_prepend(tmp_path / "second")
    original = Identity("moved_shop:make", {})
    assert str(original.fingerprint.parts) == output.strip()
    for filename, text in {"discount.txt": "2", "helper.py": "FACTOR = 3"}.items():
        Path(filename).write_text(text)
        assert compare_identities(original, original := Identity("moved_shop:make", {})) is Outcome.CHANGED


def test_env_that_is_pickled_by_value_keeps_its_fingerprint():
    """Otherwise a sweep would not use workers for an env that a script defines."""
    source = SOURCE.replace("@functools.cache", "import jax\n@jax.jit").replace(
        "LOCK, log = threading.Lock(), ", "log = "
    )
    shop_class = execute_source(source.replace("itertools.count()", "None"))["Shop"]  # as these are not picklable
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)().parts)"
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=cloudpickle.dumps(FingerprintJob(shop_class))
    )
    assert output.decode().strip() == str(Identity(shop_class, {}).fingerprint.parts)


@pytest.mark.parametrize(
    "create_value",
    [
        lambda number: (1, number),
        lambda number: datetime.date(2020, 1, number),
        lambda number: decimal.Decimal(number),
        lambda number: {(1, 2): [{"a", f"b{number}"}]},
        lambda number: np.where(np.arange(5000) == 2500, number, 0),
        lambda number: jax.random.key(number),
        lambda number: pd.DataFrame({"name": ["a"], f"column {number}": [1.0]}),
        lambda number: np.random.default_rng(number),
        lambda number: lambda demand: number * demand,
        lambda number: gym.spaces.Discrete(number),
        lambda number: range(number),
        lambda number: collections.defaultdict(lambda: number),
        lambda number: np.ma.masked_equal([1, 2], number),
        lambda number: io.StringIO(str(number)),
        lambda number: {"cost_per_token": 1000 * number},
        lambda number: {"first_pass": [0.5, number]},
        lambda number: (threading.Lock(), number),
    ],
)
def test_argument_of_any_type_is_compared_by_value(create_value):
    first, equal, other = (Identity("CartPole-v1", {"value": create_value(number)}) for number in (1, 1, 2))
    assert (compare_identities(first, equal), compare_identities(first, other)) == (Outcome.SAME, Outcome.CHANGED)


@pytest.mark.parametrize("name", ["data", "data/demand.csv"])
def test_data_that_an_argument_names_is_compared_by_content(name, tmp_path):
    identities = []
    for index, text in enumerate(["1", "1", "2"]):
        (tmp_path / f"{index}/data").mkdir(parents=True)
        (tmp_path / f"{index}/data/demand.csv").write_text(text)
        identities.append(Identity("CartPole-v1", {"paths": [str(tmp_path / str(index) / name)]}))
    assert [compare_identities(identities[0], other) for other in identities[1:]] == [Outcome.SAME, Outcome.CHANGED]


@pytest.mark.parametrize(
    ("source", "path", "expected"),
    [
        ("def make(): open(Path('data') / 'sites' / 'north.csv')", None, Outcome.CHANGED),
        ("def make(): open(os.path.join('data/sites', 'north.csv'))", None, Outcome.CHANGED),
        ("def make(): open(Path('data') / 'sites' / 'south.csv')", None, Outcome.SAME),
        ("def make(site): open(f'data/sites/{site}.csv')", None, Outcome.UNKNOWN),
        ("def make(site): open(Path('data') / f'{site}.csv')", None, Outcome.UNKNOWN),
        ("DATA_DIR = 'data'\ndef make(): open(DATA_DIR + '/sites/north.csv')", None, Outcome.UNKNOWN),
        ("def make(config): return config['data']", None, Outcome.SAME),
        ("def make(path): pass", "sqlite:///data/sites/north.csv", Outcome.CHANGED),
        ("def make(path): pass", "data/sites/*.csv", Outcome.UNKNOWN),
        ("def make(path): pass", "data", Outcome.UNKNOWN),  # it also contains a script
    ],
)
def test_edit_of_a_file_with_an_assembled_path_has_the_expected_outcome(source, path, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/sites").mkdir(parents=True)
    for name in ("download.py", "sites/north.csv", "sites/south.csv"):
        Path("data", name).write_text("1")
    make = execute_source(source)["make"]
    original = Identity(make, {"path": path})
    assert compare_identities(original, Identity(make, {"path": path})) is Outcome.SAME
    assert cloudpickle.loads(cloudpickle.dumps(original)).compute_fingerprint() == original.fingerprint
    Path("data/sites/north.csv").write_text("2")
    assert compare_identities(original, Identity(make, {"path": path})) is expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [("1000", "2000", Outcome.SAME), ("= 3", "= 4", Outcome.CHANGED), ("2 *", "5 *", Outcome.CHANGED)],
)
def test_class_constants_count_separately_and_setters_count(old, new, expected):
    source = textwrap.dedent("""
        class Config:
            steps = 1000
            price = 3

        class Shop:
            def __init__(self):
                self.price = Config.price
            @property
            def price(self):
                return self._price
            @price.setter
            def price(self, price):
                self._price = 2 * price
    """)
    original, edited = (Identity(execute_source(text)["Shop"], {}) for text in (source, source.replace(old, new)))
    assert compare_identities(original, edited) is expected


@pytest.mark.parametrize("arguments", ["'price'", "'price', 0.5"])
def test_dict_get_depends_only_on_its_key(arguments):
    original, other_steps, other_price = (
        Identity(execute_source(f"CONFIG = dict({items})\ndef make(): return CONFIG.get({arguments})")["make"], {})
        for items in ("price=1, steps=1", "price=1, steps=2", "price=2, steps=1")
    )
    assert compare_identities(original, other_steps) is Outcome.SAME
    assert compare_identities(original, other_price) is Outcome.CHANGED


@pytest.mark.parametrize(
    "create_update",
    [optax.adam, lambda rate: optax.chain(optax.clip(1.0), optax.sgd(optax.linear_schedule(rate, 0.0, 10)))],
)
def test_arguments_of_an_optimiser_are_part_of_the_fingerprint(create_update):
    first, equal, other = (Identity("CartPole-v1", {}, Settings(update=create_update(rate))) for rate in (1, 1, 1e-7))
    assert (compare_identities(first, equal), compare_identities(first, other)) == (Outcome.SAME, Outcome.CHANGED)


SECRET_FORMS = [
    lambda secret: {"api_key": secret},
    lambda secret: {"db": [{"dbPassword": secret}]},
    lambda secret: {"headers": {"Authorization": f"Basic {secret}"}},
    lambda secret: {"headers": [["X-Auth-Token", secret]]},
    lambda secret: {"auth": ["ann", secret]},
    lambda secret: {"url": f"postgresql://ann:{secret}@db.invalid/sales"},
    lambda secret: {"url": f"https://sim.invalid/v1?site=3&key={secret}"},
    lambda secret: {"dsn": f"Server=db.invalid;Uid=ann;Pwd={secret};"},
    lambda secret: {"dsn": f"host=db.invalid password='{secret}' user=ann"},
    lambda secret: {"url": f"redis://:{secret}@{secret}@cache.invalid"},
    lambda secret: {"config": f'{{"site": 3, "client_secret": "{secret}"}}'},
    lambda secret: {"command": f"simulate --token {secret}"},
    lambda secret: {"url": f"postgresql://ann@example.org:{secret}@db.invalid/sales"},
    lambda secret: {"header": f"Authorization: Basic {secret}"},
    lambda secret: {"dbpass": secret},
    lambda secret: {"token_value": secret},
]


@given(st.sampled_from(SECRET_FORMS), st.from_regex(r"[a-z]{2}[0-9][a-z0-9!%+-]{3,9}", fullmatch=True))
def test_secret_is_found_and_does_not_affect_the_fingerprint(create_args, secret):
    env_args = create_args(secret)
    assert secret not in str(redact_json(env_args))
    assert any(secret in found for found in find_secrets(env_args))
    assert Identity("CartPole-v1", env_args).fingerprint == Identity("CartPole-v1", create_args("other1")).fingerprint


def test_ordinary_arguments_are_not_secrets():
    env_args = {
        "sort_key": "delivery_date_2024",
        "key": "name",
        "max_tokens": 4096,
        "token": 3,
        "passengers": "all",
        "use_auth": True,
        "url": "https://sim.invalid:8080/a@b?sort_key=day",
        "contact": "ann@example.org",
    }
    assert redact_json(env_args) == env_args


SCALE = 1.0


@jax.jit
def scale_action(action):
    return SCALE * action


class ScaledPolicy(eqx.Module):
    logits: jax.Array

    def __call__(self, features):
        return rpgrad.Categorical(self.logits + jnp.array([0.0, 50.0]) * (SCALE - 2))


def test_compiled_programs_follow_captured_values_and_are_otherwise_shared(monkeypatch):
    offsets, traces, spaces = np.zeros(1, np.float32), [], (gym.spaces.Discrete(1), gym.spaces.Discrete(2))

    def reset(key):
        return 0

    def step(state, action, key):
        traces.append(None)
        return state, scale_action(action) + offsets[0], True

    def evaluate_policy():
        env = rpgrad.compiled_env(reset, step, *spaces)
        return rpgrad.evaluate(env, ScaledPolicy(jnp.zeros(2)), gamma=0.5, rollouts=50).mean

    assert evaluate_policy() == 0
    program_count = programs.compilation_stats.program_count
    assert (evaluate_policy(), programs.compilation_stats.program_count) == (0, program_count)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert evaluate_policy() == pytest.approx(3)
    offsets[0] = 10
    assert evaluate_policy() == pytest.approx(13)
