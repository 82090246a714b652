import gc
import random
import subprocess
import sys
from functools import partial

import cloudpickle
import equinox as eqx
import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.envs.pendulum import Pendulum
from rpgrad.envs.registry import BUILTINS
from rpgrad.errors import InputError
from rpgrad.simulators.host import get_max_episode_steps
from rpgrad.simulators.resolve import imports_code, resolve_env

SHOP_MODULE_SOURCE = """
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
from rpgrad.envs.pendulum import Pendulum

def make(g=1.0):
    return PendulumEnv(g=g)

class Shop:
    compiled = staticmethod(lambda: Pendulum(3.0))

gym.register("Shop-v0", make, max_episode_steps=7)
"""


@pytest.fixture
def restore_registry():
    original_registry = dict(gym.registry)
    yield
    for env_id in gym.registry.keys() - original_registry.keys():
        del gym.registry[env_id]


@pytest.fixture
def shop_module(tmp_path, monkeypatch, restore_registry):
    """Write the module `shop` to a working directory that is not on the import path."""
    (tmp_path / "shop.py").write_text(SHOP_MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    sys.modules.pop("shop", None)


@pytest.fixture
def tracked_env_class():
    class TrackedEnv(PendulumEnv):
        init_count = close_count = 0

        def __init__(self):
            super().__init__()
            TrackedEnv.init_count += 1

        def close(self):
            TrackedEnv.close_count += 1

    return TrackedEnv


def test_gymnasium_id_resolves_with_time_limit_and_without_checker():
    source = resolve_env("Pendulum-v1", {"g": 3.0})
    env = source.env.make()
    assert (source.name, source.reference, source.env.is_borrowed) == ("Pendulum-v1", "Pendulum-v1", False)
    assert (type(env.unwrapped), env.unwrapped.g, get_max_episode_steps(env)) == (PendulumEnv, 3.0, 200)
    assert "Checker" not in str(env)
    assert get_max_episode_steps(resolve_env("Pendulum-v1", {"max_episode_steps": 9}).env.make()) == 9


def test_unversioned_id_is_recorded_with_resolved_version():
    assert resolve_env("CartPole").reference == "CartPole-v1"


@pytest.mark.parametrize("env_id", BUILTINS)
def test_builtin_id_resolves_to_equal_envs(env_id):
    source = resolve_env(env_id)
    assert isinstance(source.env, CompiledEnv)
    assert eqx.tree_equal(source.env, resolve_env(source.reference).env)


def test_objects_and_callables_have_no_reference():
    env = gym.make("CartPole-v1")
    source = resolve_env(env)
    assert (source.name, source.reference, source.env.is_borrowed) == ("CartPole-v1", None, True)
    assert source.env.make() is env
    assert resolve_env(source) is source
    for env_like in (Pendulum(3.0), partial(Pendulum, 3.0), lambda: Pendulum(3.0)):
        assert (resolve_env(env_like).env, resolve_env(env_like).reference) == (Pendulum(3.0), None)
    assert resolve_env(Pendulum, {"max_torque": 3.0}).env == Pendulum(3.0)
    assert resolve_env(gym.spec("CartPole-v1")).env.make().spec.id == "CartPole-v1"


def test_modules_in_the_working_directory_are_found(shop_module):
    assert resolve_env("shop:make", {"g": 2.0}).env.make().g == 2.0
    assert resolve_env("shop:Shop.compiled").env == Pendulum(3.0)
    source = resolve_env("shop:Shop-v0")
    assert (source.reference, get_max_episode_steps(source.env.make())) == ("shop:Shop-v0", 7)
    with pytest.raises(InputError, match="Did you mean 'make'"):
        resolve_env("shop:mkae")


def test_pickled_factories_work_in_a_process_without_the_registered_id(restore_registry):
    gym.register("Local-v0", lambda g: PendulumEnv(g=g), max_episode_steps=7)

    def make_unpicklable_env(g):
        env = PendulumEnv(g=g)
        env.resource = (item for item in ())  # generators cannot be pickled
        return env

    factories = [
        resolve_env(env_like, {"g": 4.0}).env.make for env_like in ("Local-v0", make_unpicklable_env, PendulumEnv)
    ]
    script = "import pickle, sys; print([make().unwrapped.g for make in pickle.load(sys.stdin.buffer)])"
    process = subprocess.run([sys.executable, "-c", script], input=cloudpickle.dumps(factories), capture_output=True)
    assert process.stdout.strip() == b"[4.0, 4.0, 4.0]", process.stderr


def test_ids_and_classes_are_instantiated_lazily(tracked_env_class, restore_registry):
    gym.register("Tracked-v0", tracked_env_class)
    resolve_env(tracked_env_class), resolve_env("Tracked-v0")
    assert tracked_env_class.init_count == 0


def test_envs_built_to_inspect_a_function_are_used_or_closed(tracked_env_class):
    make_env = resolve_env(lambda: tracked_env_class()).env.make
    assert len({id(env) for env in [make_env(), make_env(), make_env()]}) == tracked_env_class.init_count == 3
    resolve_env(lambda: tracked_env_class())
    gc.collect()
    assert (tracked_env_class.init_count, tracked_env_class.close_count) == (5, 2)


def test_randomly_sampled_parameters_are_equal_in_every_instance():
    rng_state = random.getstate()
    make_env = resolve_env(lambda: PendulumEnv(g=random.random())).env.make
    assert len({make_env().g for _ in range(4)}) == 1
    assert random.getstate() == rng_state


def test_factory_of_one_shared_instance_is_borrowed_even_with_new_wrappers(tracked_env_class):
    shared_env = tracked_env_class()
    for factory in (lambda: shared_env, lambda: gym.wrappers.TimeLimit(shared_env, 5)):
        host_env = resolve_env(factory).env
        assert host_env.is_borrowed
        assert host_env.make().unwrapped is shared_env
    gc.collect()
    assert tracked_env_class.close_count == 0


def test_a_table_is_recorded_by_its_absolute_path(tmp_path, monkeypatch):
    path = tmp_path / "a:b.csv"
    path.write_text("idstatefrom,idaction,idstateto,probability,reward\n0,0,1,1,2\n1,0,0,1,3\n")
    monkeypatch.chdir(tmp_path)
    for env_like in (path, path.name):
        source = resolve_env(env_like)
        assert (source.reference, source.env.observation_space.n) == (str(path.resolve()), 2)
    assert not imports_code(source.reference)
    assert not eqx.tree_equal(source.env, resolve_env(path, {"start": 1}).env)


def test_only_module_references_import_code():
    assert all(map(imports_code, ["shop:make", "shop:Shop-v0", "a.b:C.d"]))
    assert not any(map(imports_code, ["CartPole-v1", "rpgrad/LQG", "gymnax/CartPole-v1", "/data/t.npz"]))


OldGymEnv = type("Legacy", (type("Env", (), {"__module__": "gym.core"}),), {})


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("Pendlum-v1", None, "Did you mean 'Pendulum-v1'"),
        ("Pendulum-v0", None, "Did you mean 'Pendulum-v1'"),
        ("rpgrad/Cartpole", None, "Did you mean 'rpgrad/CartPole'"),
        ("lqg", None, "Did you mean 'rpgrad/LQG'"),
        ("missing.csv", None, "missing.csv"),
        ("no_such_module:make", None, "No module named 'no_such_module'"),
        ("sims/shop.py:make", None, "sims.shop:make"),
        ("/sims/shop.py:make", None, "sims.shop:make"),
        ("rpgrad/Pendulum", {"max_torqe": 1}, "Did you mean 'max_torque'"),
        ("rpgrad/CartPole", {"gravity": 1}, "takes no arguments"),
        ("FrozenLake-v1", {"is_slipery": False}, "Did you mean 'is_slippery'"),
        (lambda size=1: None, {"sise": 2}, "Did you mean 'size'"),
        (lambda size: None, None, "missing 1 required .* 'size'"),
        ("CartPole-v1", ["g"], "env_args must map"),
        (Pendulum(), {"max_torque": 1}, "already built"),
        (PendulumEnv(), {"g": 1}, "already built"),
        (gym.wrappers.vector.ClipReward(gym.make_vec("CartPole-v1", 2), 0, 1), None, "vector wrappers"),
        (OldGymEnv, None, "old gym"),
        (OldGymEnv(), None, "old gym"),
        (lambda: None, None, "got NoneType"),
        (lambda: 1 / 0, None, "ZeroDivisionError"),
        (7, None, "got int"),
    ],
)
def test_invalid_env_error_names_the_cause(env, arguments, message):
    with pytest.raises(InputError, match=message):
        resolve_env(env, arguments)


def test_constructor_exception_raises_input_error_on_instantiation():
    with pytest.raises(InputError, match=r"FrozenLake-v1 could not be built.*5x5"):
        resolve_env("FrozenLake-v1", {"map_name": "5x5"}).env.make()


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("gymnax/Snake-misc", "gymnax", "gymnax"),
        ("brax/ant", "brax", "brax"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("Hopper-v5", "mujoco", "mujoco"),
    ],
)
def test_missing_dependency_error_names_the_extra(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install .*\[{extra}\]"):
        resolve_env(env_id)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_characters=":/"), max_size=12))
def test_any_unknown_id_raises_input_error(text):
    with pytest.raises(InputError):
        resolve_env(f"?{text}")
