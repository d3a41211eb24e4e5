//! The `teletensor` command.

use std::process::ExitCode;

/// Without a desktop, Mesa's layer for choosing an adapter prints an error that is none.
#[allow(unsafe_code, reason = "only the environment turns that layer off")]
fn silence_mesa() {
    // SAFETY: `main` calls this first, while there is no other thread.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
}

fn main() -> ExitCode {
    silence_mesa();
    teletensor_cli::run(std::env::args_os(), &[]).into()
}
