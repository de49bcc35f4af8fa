"""What native code built here needs of a machine. Found without a compiler or a subprocess."""

import functools
import os
import platform
import re
import sys
import sysconfig

from cachekit import CachekitError

CPU_INFO = "/proc/cpuinfo"
# These are the lines of x86, of Arm and s390x, of RISC-V, and of POWER.
_FEATURE_LINES = ("flags", "features", "isa", "cpu")

# Flags of timers, power, virtualisation and mitigations. They vary with the kernel and the
# hypervisor, and no compiler emits code for them. A flag that is not listed counts.
_NOT_INSTRUCTIONS = re.compile(
    r"""
    .*tsc(?!p).*
    | (ib|stibp|ssb|l1d|md_|amd_|virt_|spec_|arch_|flush_|intel_|hwp|cqm|cat_|cdp_|ept|avic|vgif).*
    | (v_|bhi_|srso|rdt_|perfctr|pause|pfthr|svm|vm|sev|x2a|split_lock|bus_lock|cpuid_|invpcid).*
    | fpu|de|pse|pse36|msr|pae|mce|mca|apic|sep|mtrr|pge|pat|ht|nx|dts|acpi|ss|tm|tm2|pbe|pebs|bts
    | art|rep_good|nopl|xtopology|extd_apicid|aperfmperf|rapl|dtes64|ds_cpl|smx|est|sdbg|xtpr|pdcm
    | pcid|dca|hypervisor|cmp_legacy|cr8_legacy|extapic|osvw|topoext|skinit|wdt|tce|bpext|cpb|epb
    | hw_pstate|pti|tpr_shadow|vnmi|flexpriority|vpid|smep|smap|umip|ospke|mba|ida|arat|pln|pts
    | dtherm|npt|lbrv|nrip_save|flushbyasid|decodeassists|irperf|pdpe1gb|la57|tme|overflow_recov
    | succor|smca|perfmon_v2|user_shstk|evtstrm|cpuid
    """,
    re.VERBOSE,
)
_ISA_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


@functools.cache
def _cpu_info(path: str) -> dict[str, list[str]]:
    """Each field's distinct values over all cores, which differ on a big.LITTLE machine."""
    fields: dict[str, set[str]] = {}
    try:
        with open(path) as file:
            for line in file:
                name, _, value = line.partition(":")
                fields.setdefault(name.strip().lower(), set()).add(value.strip())
    except OSError:
        return {}
    return {name: sorted(found) for name, found in fields.items()}


def platform_facts() -> dict[str, str]:
    return {
        "platform": f"{sys.platform} {platform.machine()}",
        "python_abi": str(sysconfig.get_config_var("EXT_SUFFIX")),
        "libc": _libc(),
    }


def cpu_flags() -> dict[str, str]:
    info = _cpu_info(CPU_INFO) if sys.platform == "linux" else {}
    lines = next((info[name] for name in _FEATURE_LINES if any(info.get(name, ()))), None)
    if lines is None:
        raise CachekitError(
            f"cannot tell this CPU's instruction sets (that takes Linux and {CPU_INFO}), and code "
            "built for another CPU could compute wrong results"
        )
    kinds = {
        " ".join(sorted(flag for flag in line.split() if not _NOT_INSTRUCTIONS.fullmatch(flag)))
        for line in lines
    }
    return {"cpu_flags": " | ".join(sorted(kinds))}


def cpu_facts() -> dict[str, str]:
    import torch

    facts = cpu_flags()
    flags = facts["cpu_flags"].split()
    facts["cpu_capability"] = torch.backends.cpu.get_cpu_capability()
    facts["libstdc++"] = _cxx_runtime()
    facts.update({name: os.environ[name] for name in _ISA_VARIABLES if name in os.environ})
    if "amx_tile" in flags:
        # This also asks the kernel for permission, as the probes that a hit skips would have done.
        facts["amx_permitted"] = str(torch.cpu._init_amx())
    if "sve" in flags:
        with open("/proc/sys/abi/sve_default_vector_length") as file:
            facts["sve_bytes"] = file.read().strip()
    return facts


def cpu_model() -> dict[str, str]:
    """What `-march=native` goes by, beside the flags. A model's name would also hold its speed."""
    fields = ("vendor_id", "cpu family", "model", "cpu implementer", "cpu part")
    info = _cpu_info(CPU_INFO)
    return {"cpu_model": " ".join(value for name in fields for value in info.get(name, ()))}


def cpu_timing_facts() -> dict[str, str]:
    """Return the CPU's model, on which timings depend, unless the machine is timing a GPU."""
    import torch

    if torch.cuda.is_available():
        return {}
    info = _cpu_info(CPU_INFO)
    model = " ".join(info.get("model name") or info.get("cpu part") or ())
    return {**cpu_facts(), "cpu_model": model, "threads": str(torch.get_num_threads())}


@functools.cache
def _libc() -> str:
    try:
        return str(os.confstr("CS_GNU_LIBC_VERSION"))
    except (AttributeError, ValueError, OSError):
        return " ".join(platform.libc_ver())


@functools.cache
def _cxx_runtime() -> str:
    """The library that torch has loaded, and so the one that a kernel will be bound to."""
    with open("/proc/self/maps", errors="replace") as file:
        names = set(re.findall(r"/(libstdc\+\+\.so[.0-9]*)", file.read()))
    return " ".join(sorted(names))
