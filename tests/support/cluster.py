"""A Redis Cluster on loopback, set up from the example in conf/."""

import contextlib
import itertools
from urllib.parse import quote

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from broker.store.keys import Keys
from tests.support.configured import CONF, Configured, Group
from tests.support.servers import eventually, free_port

_PATIENCE = 60  # seconds


def slot_of(key):
    return key_slot(key if isinstance(key, bytes) else key.encode())


def queue_key(queue):
    """The ready list of `/queue/NAME`."""
    return f"hb:queue:{{{queue.removeprefix('/queue/')}}}"


class Member(Configured):
    """One server of a cluster."""

    def __init__(self, folder, password, tls, directives):
        super().__init__(folder, (CONF / "redis-cluster.conf").read_text(), password, tls=tls)
        self.bus_port = free_port()
        self.id = None
        self.configure(
            f"cluster-port {self.bus_port}",
            f'masterauth "{password or ""}"',
            "repl-diskless-sync-delay 0",
            *(f"{name.replace('_', '-')} {value}" for name, value in directives.items()),
        )

    def cluster(self, *words):
        """Run a CLUSTER subcommand, and return its reply unparsed."""
        return self.client.execute_command("CLUSTER", *words)

    def keys(self, pattern="*"):
        return sorted(key.decode() for key in self.client.scan_iter(pattern, count=1000))

    @property
    def is_primary(self):
        return self.client.role()[0] == b"master"

    @property
    def is_ok(self):
        return b"cluster_state:ok" in self.cluster("INFO")

    @property
    def _well_members(self):
        """The rows of CLUSTER NODES, split into fields, for the members that it takes to be well."""
        rows = (line.split() for line in self.cluster("NODES").decode().splitlines())
        return [row for row in rows if "fail" not in row[2] and "handshake" not in row[2]]

    @property
    def view(self):
        """Whom it follows, by the id of each member that it takes to be well. A primary follows `-`."""
        return {row[0]: row[3] for row in self._well_members}

    def sees_slots_at(self, primary):
        return any(row[0] == primary.id and row[8:] for row in self._well_members)

    @property
    def epochs(self):
        """The config epoch of each member that it takes for a primary, by id."""
        return {row[0]: row[6] for row in self._well_members if "master" in row[2]}


class Cluster(Group):
    """`shards` primaries with equal shares of the slots, and `replicas` replicas for each.

    `directives` are added to every server's file, with `_` for `-`. A shard keeps its place in `primaries`
    through a failover. Starting takes two seconds, for which Redis holds a new primary back.
    """

    def __init__(self, folder, shards=3, replicas=0, password=None, tls=None, **directives):
        super().__init__()
        self._password, self._tls = password, tls
        if replicas:
            directives = {"cluster_node_timeout": 1500, "cluster_replica_validity_factor": 0, **directives}
        self._shards = [
            [
                Member(folder / f"shard{shard}-{copy}", password, tls, directives)
                for copy in range(1 + replicas)
            ]
            for shard in range(shards)
        ]  # each with its primary first
        self._owners = [slot * shards // SLOTS for slot in range(SLOTS)]
        self.servers = [server for shard in self._shards for server in shard]
        self.client = None

    def _start(self):
        for server in self.servers:
            self.push(server)
            server.spawn()
        for epoch, server in enumerate(self.servers, 1):
            server.id = server.await_start().cluster("MYID").decode()
            server.cluster("SET-CONFIG-EPOCH", epoch)
        for number, primary in enumerate(self.primaries):
            first = self._owners.index(number)
            primary.cluster("ADDSLOTSRANGE", first, first + self._owners.count(number) - 1)
        for one, other in itertools.combinations(self.servers, 2):  # gossip would take seconds
            one.cluster("MEET", "127.0.0.1", other.public_port, other.bus_port)
        for primary, *replicas in self._shards:
            for replica in replicas:
                eventually(lambda: primary.id in replica.view, _PATIENCE)  # noqa: B023
                replica.cluster("REPLICATE", primary.id)
        self.settle()
        # A replica that has yet to hear of its primary's slots would take over none.
        for primary, *replicas in self._shards:
            eventually(lambda: all(each.sees_slots_at(primary) for each in replicas), _PATIENCE)  # noqa: B023
        self.client = redis.RedisCluster(
            "127.0.0.1", self.servers[0].port, password=self._password, protocol=2
        )
        self.callback(self.client.close)

    def settle(self):
        """Wait until every server serves and knows each one's role, and every replica is connected."""

        def settled():
            roles = {
                server.id: "-" if server is shard[0] else shard[0].id
                for shard in self._shards
                for server in shard
            }
            return all(server.is_ok and server.view == roles for server in self.servers) and all(
                replica.client.role()[3] == b"connected" for shard in self._shards for replica in shard[1:]
            )

        eventually(settled, _PATIENCE)

    @property
    def url(self):
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        hosts = ",".join(f"127.0.0.1:{server.public_port}" for server in self.servers)
        if self._tls:
            return f"rediss+cluster://{login}{hosts}?ssl_ca_certs={self._tls.root}"
        return f"redis+cluster://{login}{hosts}"

    # Where things are

    @property
    def primaries(self):
        return [shard[0] for shard in self._shards]

    def replicas_of(self, primary):
        return self._shard_with(primary)[1:]

    def _shard_with(self, server):
        return next(shard for shard in self._shards if server in shard)

    def owner_of(self, slot):
        return self._shards[self._owners[slot]][0]

    def primary_of(self, key):
        return self.owner_of(slot_of(key))

    def shared(self, role):
        """The name of a key that concerns the whole broker."""
        keys = Keys("hb", cluster=True)
        return keys.in_slot(keys.home, role)

    def queue_on(self, primary, stem="/queue/q"):
        """The first of `stem`-0, `stem`-1 and so on that lives on this primary's shard."""
        names = (f"{stem}-{number}" for number in itertools.count())
        return next(name for name in names if self.primary_of(queue_key(name)) is primary)

    def keys(self, pattern="*"):
        return sorted(key for primary in self.primaries for key in primary.keys(pattern))

    # Resharding

    def move_slot(self, slot, to):
        """Give the slot and its keys to the primary `to`, as `redis-cli --cluster reshard` does."""
        with self.half_moved(slot, to, keys=0):
            pass

    @contextlib.contextmanager
    def half_moved(self, slot, to, keys=1):
        """Begin to move the slot, and finish on leaving. Meanwhile, only so many of its `keys` have gone."""
        source = self.owner_of(slot)
        if source is to:
            yield
            return
        to.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", to.id)
        try:
            self._migrate(slot, source, to, keys)
            yield
        finally:
            while self._migrate(slot, source, to, 10):
                pass
            for primary in dict.fromkeys([to, source, *self.primaries]):
                primary.cluster("SETSLOT", slot, "NODE", to.id)
            self._owners[slot] = self.primaries.index(to)
            eventually(self._epochs_are_agreed, _PATIENCE)

    def _epochs_are_agreed(self):
        """A server that takes a slot before it has heard the latest epoch may lose it again to old gossip."""
        first, *others = (primary.epochs for primary in self.primaries)
        return all(other == first for other in others)

    def _migrate(self, slot, source, to, count):
        if keys := source.cluster("GETKEYSINSLOT", slot, count):
            login = ["AUTH", self._password] if self._password else []
            source.client.execute_command(
                "MIGRATE", "127.0.0.1", to.public_port, "", 0, _PATIENCE * 1000, *login, "KEYS", *keys
            )
        return keys

    # Failover

    def kill_primary(self, server):
        """Returns the replica that takes over, once it has. `restart` brings the dead server back."""
        self.settle()
        server.kill()
        return self.await_heir(server)

    def await_heir(self, server):
        """Returns the replica that takes a primary's place, once it has."""
        shard = self._shard_with(server)

        def promoted():
            with contextlib.suppress(redis.ConnectionError):
                return next((replica for replica in shard[1:] if replica.is_primary), None)

        heir = eventually(promoted, _PATIENCE)
        shard.remove(heir)
        shard.insert(0, heir)
        return heir

    def restart(self, server):
        """Start a dead server. If another has taken its place, it comes back as that one's replica."""
        server.client.connection_pool.disconnect()
        server.start()
        self.settle()
