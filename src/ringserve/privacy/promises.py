"""Which of the promises in docs/privacy.md do not hold for this process."""

from ringserve.config import EngineConfig
from ringserve.privacy.allocator import why_not_wiping
from ringserve.privacy.process import is_hardened, why_swappable
from ringserve.privacy.residue import WIPES_STACKS

WARNING = "Privacy warning: "  # `ringserve verify` reads the lines that start so
# This one is known only once the model is loaded.
BROKEN_BY_FALLBACK = (
    "token ids stay in the GPU driver's buffers, and activations on the GPU, because the torch "
    "backend serves in place of a kernel that failed"
)


def broken_promises(config: EngineConfig, stores_responses: bool = False) -> list[str]:
    broken = []
    if reason := why_not_wiping():
        broken.append(f"freed memory is not overwritten, because {reason}")
    if not WIPES_STACKS:
        broken.append("threads' stacks are not wiped, because the native extension is not built")
    if not is_hardened():
        broken.append("the process can be dumped and traced, because only Linux can forbid that")
    if reason := why_swappable():
        broken.append(f"memory can reach the disk, because {reason}")
    if config.enable_prefix_caching:
        broken.append(
            f"prompts stay in memory for {config.prefix_cache_ttl:g} s after their last use, "
            "because of --enable-prefix-caching"
        )
    if stores_responses:
        broken.append(
            f"responses stay in memory for {config.prefix_cache_ttl:g} s, "
            "because of --enable-response-store"
        )
    return broken
