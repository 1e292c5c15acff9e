import lockstep
from lockstep.cluster import world


def on_ranks(function, nproc):
    """Run `function` on real processes, and return each rank's result."""
    return lockstep.launch(lambda: world.current().all_gather(function()), nproc=nproc)
