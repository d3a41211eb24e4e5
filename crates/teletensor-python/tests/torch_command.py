"""The `teletensor` command with `torch:cpu` in place of its first device, for Rust's tests.

With `AUDIT_LOG` set, every kernel is audited, and each finding is a line of that file.
"""

import os
import sys

from teletensor._command import main

if "--device" in sys.argv:
    sys.argv[sys.argv.index("--device") + 1] = "torch:cpu"
    if "AUDIT_LOG" in os.environ:
        import kernel_audit

        kernel_audit.install(os.environ["AUDIT_LOG"])
sys.exit(main())
