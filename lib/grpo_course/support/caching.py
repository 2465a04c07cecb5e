"""Cache a function's result for the lifetime of its argument."""

import functools
import weakref
from collections.abc import Callable


def cache_by_identity[Argument, Result](
    function: Callable[[Argument], Result],
) -> Callable[[Argument], Result]:
    """Key the cache by `id`, because an argument may be unhashable, as a user's dataclass is."""
    results: dict[int, Result] = {}

    @functools.wraps(function)
    def get_result(argument: Argument, /) -> Result:
        if (key := id(argument)) not in results:
            results[key] = function(argument)
            weakref.finalize(argument, results.pop, key, None)
        return results[key]

    return get_result
