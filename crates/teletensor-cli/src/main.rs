//! The `teletensor` command: hosts this machine's devices, and inspects servers.

mod admin;
mod client;
mod config;
mod devices;
mod doctor;
mod output;
mod serve;
mod status;
mod store;
mod table;
mod units;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Hosts tensor devices for other machines, and inspects servers.
#[derive(Parser)]
#[command(name = "teletensor", version)]
enum Command {
    /// Host this machine's devices
    Serve(Box<serve::Arguments>),
    /// List this machine's devices, or a server's
    Devices(devices::Arguments),
    /// Show a server's sessions, memory and throughput
    Status(status::Arguments),
    /// Measure the link to a server, and say what limits it
    Doctor(doctor::Arguments),
    /// Add, list and revoke a running server's tokens
    #[command(subcommand)]
    Token(admin::Token),
    /// End a session on a running server
    Kill(admin::Kill),
    /// Publish, list and remove the weights that this machine's server keeps
    #[command(subcommand)]
    Store(store::Command),
    /// Print a script with which a shell completes this command
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

/// Without a desktop, Mesa's layer for choosing an adapter prints an error that is none.
#[allow(unsafe_code, reason = "only the environment turns that layer off")]
fn silence_mesa() {
    // SAFETY: `main` calls this first, while there is no other thread.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
}

fn main() -> ExitCode {
    silence_mesa();
    let mut out = output::Output::default();
    let result = config::parse().and_then(|command| match command {
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Devices(arguments) => devices::run(&arguments, &mut out),
        Command::Doctor(arguments) => doctor::run(&arguments, &mut out),
        Command::Status(arguments) => status::run(&arguments, &mut out),
        Command::Token(command) => admin::token(&command, &mut out),
        Command::Kill(arguments) => admin::kill(&arguments, &mut out),
        Command::Store(command) => store::run(&command, &mut out),
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "teletensor", &mut script);
            Ok(out.write_all(&script)?)
        }
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // What a shell reports for a program that SIGPIPE ended.
        Err(_) if out.is_closed() => ExitCode::from(141),
        Err(error) => {
            let _ = writeln!(
                std::io::stderr(),
                "error: {}",
                format!("{error:#}").replace(char::is_control, " ")
            );
            ExitCode::FAILURE
        }
    }
}
