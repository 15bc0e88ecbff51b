"""Each attention kernel beside its Triton twin, at the 8B shape over a full ring of zeros."""

from dataclasses import replace

from benchmarks.gpu.common import SINKS, Sizes, copy_bandwidth, release, verdict
from ringserve.backends.cuda.choices import KernelChoices, Tuning
from ringserve.backends.cuda.gpu import Device, Gpu
from ringserve.backends.cuda.self_check import run_check
from ringserve.backends.cuda.startup import FAST_PATHS
from ringserve.backends.cuda.timing import AttentionLoad, attention_seconds
from ringserve.backends.protocol import BackendOptions

TARGET_SHARE = 0.8


def layer_seconds(
    device: Device, sizes: Sizes, options: BackendOptions, choices: KernelChoices, **load: int
) -> float:
    sized = AttentionLoad(window=sizes.window, layers=sizes.layers, **load)
    sized = replace(sized, passes=max(1, sizes.passes // (sized.sequences * sized.tokens)))
    try:
        return attention_seconds(options, device, choices, sized)
    finally:
        release(device)


def main(device: Device, sizes: Sizes) -> None:
    bandwidth = copy_bandwidth(device, sizes)
    triton = KernelChoices(tuning=Tuning.read(device.gpu.name))
    print("One layer, its merge included. Decoding also gives its share of the copy's bandwidth.")
    for cache in (sizes.dtype, "fp8"):
        options = sizes.options(cache)
        spec = replace(options.layout.groups[0], num_layers=1)
        read = (SINKS + sizes.window) * spec.token_bytes(cache)
        for name, kernel, key, counts in (
            ("cuda_decode", "CUDA C++", "sequences", (1, sizes.batch)),
            (
                "flash_prefill",
                device.flash_name,
                "tokens",
                (sizes.max_tokens // 4, sizes.max_tokens),
            ),
        ):
            twins = {"Triton": triton, kernel: replace(triton, **{name: True})}
            if symptom := run_check(FAST_PATHS[name].check, options, device, twins[kernel]):
                print(f"{kernel} FAILED its check: it {symptom}")
                del twins[kernel]
            for count in counts:
                for twin, choices in twins.items():
                    seconds = layer_seconds(device, sizes, options, choices, **{key: count})
                    line = f"{cache:8} cache, {count:4} {key:9} {twin:18}{seconds * 1e6:9.1f} us"
                    if key == "sequences":
                        share = count * read / seconds / bandwidth
                        line += f"{share:6.0%}"
                        if count == sizes.batch:
                            line += f"  target {TARGET_SHARE:.0%}: {verdict(share >= TARGET_SHARE)}"
                    print(line)


if __name__ == "__main__":
    main(Gpu(0), Sizes())
