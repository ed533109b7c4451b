"""`benchmarks/overlap.py` on the remote path: two hosts of one rank, whose network is slowed."""

import os
import tempfile

import harness
import overlap
from support import remote

from moe_comm.cli.launcher.mps import private_mps
from moe_comm.cli.launcher.pool import RankPool
from moe_comm.transports.nvshmem import costs


def run(options):
    remote.split_host(1)
    costs.NETWORK_RATE = options.mb_per_s
    records = overlap.run(options)
    assert remote.bytes_put() > 0, "NVSHMEM left the plugin out"
    return records


def main():
    parser = overlap.arguments()
    parser.add_argument("--mb-per-s", type=int, default=4000, help="of the network")
    parser.set_defaults(shapes=["wide"], tokens=16384, max_tokens=[16384], calls=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, remote.host() as host, private_mps() as mps:
        os.environ["LD_PRELOAD"] = remote.build(folder)
        slow = {"MOE_COMM_TEST_MB_PER_S": str(options.mb_per_s), "NVSHMEM_SYMMETRIC_SIZE": "2G"}
        with RankPool(2, host | mps | slow) as pool:
            pool.run(harness.on_rank, run, options, [])


if __name__ == "__main__":
    main()
