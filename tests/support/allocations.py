"""What a call asks of torch's allocator on the CPU."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def allocations(function, *args):
    """The bytes of each allocation in a second call, in order. A negative number is a release."""
    function(*args)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function(*args)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def peak_bytes(function, *args):
    return max(accumulate(allocations(function, *args)))
