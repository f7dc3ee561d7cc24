"""`python -m benchmarks [NAME...]`. Each runs in a process of its own; keep the machine quiet."""

import subprocess
import sys

BENCHMARKS = {
    "drain": "Draining 3,000 pending pods onto 1,000 nodes",
    "arrivals": "Pods arriving at 100 a second, created to bound",
    "decision": "One decision on a full fleet",
    "preemption": "Choosing victims, placing a gang, and an urgent pod's wait",
    "packing": "Packing",
    "webhook": "The webhook",
    "health": "Xid to subscriber, storms, and the idle agent",
    "condition": "Xid to Node condition",
    "footprint": "5,000 nodes and 100,000 pods",
    "commands": "The command line",
    "telemetry": "Faults beside the reports of use of 5,000 nodes",
    "metering": "The agent measuring 80 pods on eight cards (needs root)",
    "pod_start": "40 pods on a real kubelet (needs root)",
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"No benchmark is named {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}.")
failed = []
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n{BENCHMARKS[name]}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"Did not finish: {', '.join(failed)}" if failed else 0)
