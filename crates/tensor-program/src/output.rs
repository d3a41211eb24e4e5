//! Standard output, standard error, and the exit code.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};

/// Writes a line to standard error. If nobody reads that, the work goes on without it.
pub fn log(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// The reader of standard output has gone, as `head` does when it has enough.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct OutputClosed;

/// Writes to standard output at once. If that is a closed pipe, [`exit_code`] keeps quiet about the error.
pub fn print(text: impl Display) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints a failure as one line.
pub fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // What a shell reports for a program that SIGPIPE ended.
        Err(error) if error.is::<OutputClosed>() => ExitCode::from(141),
        Err(error) => {
            log(format_args!("error: {}", format!("{error:#}").replace(char::is_control, " ")));
            ExitCode::FAILURE
        }
    }
}
