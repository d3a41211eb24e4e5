//! The subcommands, and the way from a command line to an exit code.

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser};

use crate::{
    DeviceFamily, admin, api, chat, config, devices, doctor, output, serve, status, store,
};

/// Hosts tensor devices for other machines, and runs language models on them.
#[derive(Parser)]
#[command(name = "teletensor", version)]
pub enum Command {
    /// Host this machine's devices
    Serve(Box<serve::Arguments>),
    /// Answer a prompt with a language model, or chat with it
    Run(Box<chat::Arguments>),
    /// Serve a language model to OpenAI's clients
    Api(Box<api::Arguments>),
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

/// Runs the command line `arguments`, whose first is the program's name, and gives the exit code.
/// `serve --device` also takes the devices of `families`.
///
/// It never ends the process. `serve` and `api` take over the panic hook and the signals that stop
/// them, and set the global `tracing` subscriber unless there is one. A chat takes over Ctrl+C.
pub fn run(arguments: impl IntoIterator<Item: Into<OsString>>, families: &[DeviceFamily]) -> u8 {
    let words = arguments.into_iter().map(Into::into).collect();
    let mut out = output::Output::default();
    let result = config::parse(words).and_then(|command| match command {
        Command::Serve(arguments) => serve::run(&arguments, families),
        Command::Run(arguments) => chat::run(&arguments, &mut out),
        Command::Api(arguments) => api::run(&arguments),
        Command::Devices(arguments) => devices::run(&arguments, families, &mut out),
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
    let Err(error) = result else { return 0 };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        // `--help` and `--version` end here too.
        let _ = usage.print();
        return usage.exit_code() as u8;
    }
    if out.is_closed() {
        // What a shell reports for a program that SIGPIPE ended.
        return 141;
    }
    let line = format!("{error:#}").replace(char::is_control, " ");
    let _ = writeln!(std::io::stderr(), "error: {line}");
    1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn help_a_misuse_and_a_failure_each_give_their_exit_code_and_leave_the_process_running() {
        assert_eq!(run(["teletensor", "--version"], &[]), 0);
        assert_eq!(run(["teletensor", "serve", "--no-such-flag"], &[]), 2);
        assert_eq!(run(["teletensor", "status", "no server"], &[]), 1);
    }
}
