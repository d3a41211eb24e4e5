//! A `teletensor serve` process on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};

use teletensor::{Device, RemoteHost, RemoteOptions, ServerStatus};

use crate::{built, clean_command};

/// A way to reach a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Plain WebSocket.
    Ws,
}

/// Makes a test of each named function for each [`Transport`], which the function takes.
#[macro_export]
macro_rules! on_every_transport {
    ($($scenario:ident),* $(,)?) => {
        $crate::on_every_transport!(@one ws, Ws, $($scenario)*);
    };
    (@one $module:ident, $transport:ident, $($scenario:ident)*) => {
        mod $module {$(
            #[test]
            fn $scenario() {
                super::$scenario($crate::Transport::$transport);
            }
        )*}
    };
}

/// A server process, killed on drop.
#[derive(Debug)]
pub struct Server {
    child: Child,
    /// The device string that it printed.
    pub spec: String,
}

impl Server {
    /// Starts a server with two kernel threads and `arguments`, and waits until it is ready.
    pub fn start(transport: Transport, arguments: &[&str]) -> Self {
        let mut command = clean_command(built("teletensor"));
        command.args(["serve", "--threads", "2"]).args(arguments);
        if !arguments.contains(&"--listen") {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        Self::from_command(command, transport)
    }

    /// Runs a program that prints its device strings as `teletensor serve` does.
    pub fn from_command(mut command: Command, transport: Transport) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .expect("the server starts");
        let prefix = match transport {
            Transport::Ws => "TELETENSOR_DEVICE=ws://",
        };
        let mut lines = BufReader::new(child.stdout.as_mut().expect("it is piped"))
            .lines()
            .map_while(Result::ok);
        let line = lines
            .find(|line| line.starts_with(prefix))
            .expect("the server prints its device string");
        Self { child, spec: line["TELETENSOR_DEVICE=".len()..].to_owned() }
    }

    /// How to connect to its first device.
    pub fn options(&self) -> RemoteOptions {
        self.spec.parse().expect("the printed string parses")
    }

    /// The server, as a client names it.
    pub fn host(&self) -> RemoteHost {
        self.options().host().clone()
    }

    /// A new session on its first device.
    pub fn connect(&self) -> Device {
        self.options().new_session().init().expect("the server takes a session")
    }

    /// What it says of itself.
    pub fn status(&self) -> ServerStatus {
        self.host().status().expect("the server gives its status")
    }

    /// The `host:port` of its WebSocket listener.
    pub fn address(&self) -> &str {
        self.spec.split(['/', '?']).nth(2).expect("the string has an address")
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal, such as `TERM`.
    pub fn signal(&self, name: &str) {
        let sent =
            clean_command("sh").args(["-c", &format!("kill -{name} {}", self.pid())]).status();
        assert!(sent.expect("a shell runs").success());
    }

    /// Waits for it to end.
    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().expect("the server was started")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
