"""What each mechanism buys: the yardstick's step with it switched off, over the step with everything on.

python mechanisms.py [WORKLOAD ...]
"""

import sys

from harness import side_by_side, workloads

ONLY_FOR = {"split_batch_norm": "resnet", "scatter_in_place": "gnn", "merge_products": "lstm", "merge_sums": "lstm"}
PASSES = ("fuse", "bands", *ONLY_FOR, "update_in_place", "plan_memory")

if __name__ == "__main__":
    for name in sys.argv[1:] or workloads.WORKLOADS:
        passes = [each for each in PASSES if ONLY_FOR.get(each, name) == name]
        on, *others = side_by_side(name, "anfold-jit", [{"ANFOLD_DISABLE_PASSES": each} for each in ("", *passes)])
        print(f"{name:7}compiled {on['ms']:8.2f} ms {on['mb']:5.0f} MB")
        for each, off in zip(passes, others):
            print(f"{'':7}  without {each:18}{off['ms'] / on['ms']:5.2f}x the time {off['mb']:5.0f} MB")
        on, off = side_by_side(name, "anfold", [{"ANFOLD_BACKWARD_CACHE": flag} for flag in "10"])
        print(f"{'':7}eager    {on['ms']:8.2f} ms {on['mb']:5.0f} MB")
        print(
            f"{'':7}  without {'the backward cache':18}{off['ms'] / on['ms']:5.2f}x the time {off['mb']:5.0f} MB",
            flush=True,
        )
