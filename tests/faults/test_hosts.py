"""Several hosts, as network namespaces with names and keys."""

import signal

import pytest

from loader_workers.protocol.keys import make_keys
from tests.faults.injector import kill, saved_step, status_of, total
from tests.harness import same_weights, wait_until
from tests.network import Network

KEYS = "--keys", "keys"
CONNECT = "--loaders.connect", "tcp://loader:5555"


@pytest.fixture
def network(injector):
    make_keys(injector.folder / "keys")
    with Network() as network:
        yield network


def serve(injector, machine, *words):
    return injector.host(*words, "--metrics.port", 9500, bind="tcp://0.0.0.0:5555", on=machine)


def built(machine):
    return total(machine.fetch(9500), "loader_batches_total")


def test_two_trainer_hosts_survive_a_partitioned_loader_host_and_a_restart(injector, network, undisturbed):
    loaders = [network.add(f"loader-{number}", "loader") for number in (1, 2)]
    trainers = [network.add(f"trainer-{number}") for number in (1, 2)]
    for machine in loaders:
        serve(injector, machine, *KEYS)

    def launch(machine):
        launcher = [
            "--nnodes=2",
            "--max-restarts=3",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=trainer-1:29400",
        ]
        launcher += ["--rdzv-conf=last_call_timeout=1"]
        words = *CONNECT, *KEYS, "--loaders.reissue_seconds", 0.5
        # With a shared store, torchrun never tells a host that rejoins where that store is.
        env = {"GLOO_SOCKET_IFNAME": "eth0", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
        return injector.torchrun(*words, ranks=2, launcher=launcher, on=machine, env=env)

    injector.arm("step-3-rank-0", "step-5-rank-0", "step-7-rank-0", "step-12-rank-0")
    first, _ = map(launch, trainers)
    busy = injector.catch_loader("step-3-rank-0")
    (lost,) = [machine for machine in loaders if busy in machine.pids()]
    lost.cut()
    injector.release("read-train")
    injector.kill_at("step-5-rank-0")  # whose store must outlive it
    injector.held("step-7-rank-0")
    lost.heal()
    injector.release("step-7-rank-0")
    injector.held("step-12-rank-0")
    trainers[1].crash()
    wait_until(lambda: (injector.out / "checkpoints/step-00000012").exists())
    second = launch(trainers[1])
    first.finish(check=True)
    second.finish(check=True)
    assert "resuming at step 12" in injector.output and all(map(built, loaders))
    assert {"restarts": 2, "recoveries": 1, "lost_steps": 0}.items() <= status_of(injector.out).items()
    assert same_weights(injector.out, undisturbed(ranks=4))


def test_a_survivor_saves_on_a_signal_though_the_machine_with_the_store_has_lost_power(injector, network):
    machines, runs = [network.add(f"trainer-{rank}") for rank in range(2)], []
    injector.arm(point := "step-7-rank-0")
    for rank, machine in enumerate(machines):
        env = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        env |= {"MASTER_ADDR": "trainer-0", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
        runs.append(injector.start(on=machine, env=env, parents=True))
    injector.held(point)
    machines[0].cut()
    machines[0].crash()
    runs[1].wait_for("torchrun's store on trainer-0 does not answer")
    runs[1].kill(0, signal.SIGTERM)
    assert "told to stop while a rank was silent" in runs[1].finish().output
    assert saved_step(injector.out) == 7


def test_a_name_is_followed_as_its_addresses_change(injector, network, undisturbed):
    trainer = network.add("trainer")
    injector.arm("step-2-rank-0")
    run = injector.start(*CONNECT, "--insecure", on=trainer)
    wait_until(lambda: (injector.out / ".lock").exists())
    old = network.add("old", "loader")
    host = serve(injector, old, "--insecure")
    injector.catch_loader("step-2-rank-0")
    new = network.add("new", "loader")
    serve(injector, new, "--insecure")
    run.wait_for(f"loader host tcp://{new.address}:5555 joined")
    old.names.remove("loader")
    kill(host.pids[0], signal.SIGKILL)
    run.finish(check=True)
    assert built(new) and same_weights(injector.out, undisturbed())


def test_beyond_loopback_each_side_needs_keys_or_to_be_told_it_may_go_without(injector, network):
    machine = network.add("loader")
    for started in (
        injector.start_host(bind="tcp://0.0.0.0:5555", on=machine),
        injector.start(*CONNECT, on=network.add("trainer")),
    ):
        result = started.finish()
        assert result.code == 1 and "is beyond loopback, so it needs keys" in result.output
        assert "stoker keygen" in result.output and "--insecure" in result.output
