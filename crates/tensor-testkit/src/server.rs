//! A `teletensor serve` process on loopback.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use iroh_tickets::endpoint::EndpointTicket;
use teletensor::{Device, EndpointId, IrohHost, RemoteHost, RemoteOptions, ServerStatus};
use tempfile::{NamedTempFile, TempDir, TempPath};

use crate::{DelayProxy, built, clean_command};

/// A way to reach a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Plain WebSocket.
    Ws,
    /// WebSocket over TLS, with a pinned certificate.
    Wss,
    /// Iroh, directly.
    Iroh,
    /// Iroh, through a relay on loopback and by no other path.
    #[cfg(feature = "relay")]
    Relay,
}

impl Transport {
    /// Whether it only wraps the links of another, in TLS or in a relay. That takes several times
    /// the CPU for each byte, so a test of sheer size or number is smaller on it.
    pub fn is_layered(self) -> bool {
        !matches!(self, Self::Ws | Self::Iroh)
    }

    fn flags(self) -> Vec<&'static str> {
        match self {
            Self::Ws => Vec::new(),
            Self::Wss => vec!["--tls"],
            Self::Iroh => vec!["--iroh", "--iroh-listen", "127.0.0.1:0", "--relays", "disabled"],
            #[cfg(feature = "relay")]
            Self::Relay => vec!["--iroh", "--relay-only", "--relays", crate::relay_url()],
        }
    }

    fn scheme(self) -> &'static str {
        match self {
            Self::Ws => "ws://",
            Self::Wss => "wss://",
            _ => "iroh://",
        }
    }
}

/// Makes a test of each named function for each [`Transport`], which the function takes.
#[macro_export]
macro_rules! on_every_transport {
    ($($scenario:ident),* $(,)?) => {
        $crate::on_every_transport!(@one ws, Ws, $($scenario)*);
        $crate::on_every_transport!(@one wss, Wss, $($scenario)*);
        $crate::on_every_transport!(@one iroh, Iroh, $($scenario)*);
        $crate::on_every_transport!(@one relay, Relay, $($scenario)*);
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
    /// The device string that it printed for the transport that was asked for.
    pub spec: String,
    /// What it has printed, up to that string.
    pub printed: Vec<String>,
    /// The token that it has made and printed, if it has.
    pub printed_token: Option<String>,
    /// What [`options`](Self::options) shows it.
    pub token: Option<String>,
    home: Option<TempDir>,
    log: TempPath,
    /// What started it, without the environment's token.
    command: Vec<OsString>,
}

impl Server {
    /// Starts a server with two kernel threads and `arguments`, and waits until it is ready.
    /// Without a `--token-file` it is open.
    pub fn start(transport: Transport, arguments: &[&str]) -> Self {
        let open = (!arguments.contains(&"--token-file")).then_some("--open");
        Self::in_new_home(Self::command(transport, arguments).args(open), transport)
    }

    /// As [`start`](Self::start), for a server that asks for `token`.
    pub fn with_token(transport: Transport, token: &str, arguments: &[&str]) -> Self {
        let mut command = Self::command(transport, arguments);
        let mut server = Self::in_new_home(command.env("TELETENSOR_TOKEN", token), transport);
        server.token = Some(token.into());
        server
    }

    /// As [`with_token`](Self::with_token), with the address of its live page. It logs as JSON.
    pub fn with_page(transport: Transport, token: &str, arguments: &[&str]) -> (Self, String) {
        let mut command = Self::command(transport, arguments);
        command.args(["--http", "127.0.0.1:0", "--log-format", "json"]);
        let mut server = Self::in_new_home(command.env("TELETENSOR_TOKEN", token), transport);
        server.token = Some(token.into());
        let log = server.log();
        let address = log.split("http://").nth(1).and_then(|rest| rest.split('"').next());
        (server, address.expect("it logs the address of its page").into())
    }

    /// What it has written to standard error.
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).expect("its log is text")
    }

    /// The command for a server on loopback, by default of the CPU. It has no `TELETENSOR_HOME` yet.
    pub fn command(transport: Transport, arguments: &[&str]) -> Command {
        let mut command = clean_command(built("teletensor"));
        command.arg("serve").args(transport.flags()).args(arguments);
        for default in [["--listen", "127.0.0.1:0"], ["--device", "cpu"], ["--threads", "2"]] {
            if !arguments.contains(&default[0]) {
                command.args(default);
            }
        }
        command
    }

    fn in_new_home(command: &mut Command, transport: Transport) -> Self {
        let home = tempfile::tempdir().expect("there is a temporary folder");
        let mut server = Self::from_command(command.env("TELETENSOR_HOME", home.path()), transport);
        server.home = Some(home);
        server
    }

    /// Runs a program that prints its device strings as `teletensor serve` does.
    pub fn from_command(command: &mut Command, transport: Transport) -> Self {
        let (file, log) = NamedTempFile::new().expect("there is a temporary folder").into_parts();
        let mut child =
            command.stdout(Stdio::piped()).stderr(file).spawn().expect("the server starts");
        let mut output = BufReader::new(child.stdout.as_mut().expect("it is piped"));
        let mut printed = Vec::new();
        let spec = output.by_ref().lines().map_while(Result::ok).find_map(|line| {
            printed.push(line.strip_prefix("TELETENSOR_DEVICE=")?.to_owned());
            printed.last().filter(|spec| spec.starts_with(transport.scheme())).cloned()
        });
        let spec = spec.expect("the server prints its device string");
        // It prints all in one write, so the rest has come too.
        let printed_token = String::from_utf8_lossy(output.buffer())
            .split_whitespace()
            .find_map(|word| word.strip_prefix("TELETENSOR_TOKEN=").map(String::from));
        Self {
            child,
            spec,
            printed,
            printed_token,
            token: None,
            home: None,
            log,
            command: command.get_args().map(Into::into).collect(),
        }
    }

    /// Kills it, and starts it again with the same home, flags and addresses.
    pub fn restart(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        let transport = [Transport::Ws, Transport::Wss]
            .into_iter()
            .find(|it| self.spec.starts_with(it.scheme()));
        let udp = self.iroh_address().map(|(_, udp)| udp);
        let mut command = clean_command(built("teletensor"));
        for (place, word) in self.command.iter().enumerate() {
            match self.command[place.saturating_sub(1)].to_str() {
                Some("--listen") => command.arg(self.address()),
                Some("--iroh-listen") => {
                    command.arg(udp.expect("the ticket has its address").to_string())
                }
                _ => command.arg(word),
            };
        }
        // With a port of its own, a server would look for another key than it has made.
        if transport.is_none() {
            command.arg("--identity").arg(self.home().join("iroh.key"));
        }
        command
            .env("TELETENSOR_HOME", self.home())
            .envs(self.token.iter().map(|it| ("TELETENSOR_TOKEN", it)));
        std::mem::swap(
            &mut self.child,
            &mut Self::from_command(&mut command, transport.unwrap_or(Transport::Iroh)).child,
        );
    }

    fn iroh_address(&self) -> Option<(EndpointId, SocketAddr)> {
        let ticket: EndpointTicket = self.spec.trim_start_matches("iroh://").parse().ok()?;
        Some((ticket.endpoint_addr().id, *ticket.endpoint_addr().ip_addrs().next()?))
    }

    /// A new session over plain WebSocket or direct Iroh, through a proxy that adds `round_trip`.
    /// Another server that dials the same WebSocket address meets no delay.
    pub fn connect_far(&self, round_trip: Duration) -> anyhow::Result<Device> {
        let host = match self.iroh_address() {
            Some((id, udp)) => {
                let proxy = DelayProxy::udp(udp, round_trip)?.address;
                RemoteHost::iroh(IrohHost::new(id).with_direct_address(proxy))
            }
            None => {
                let delays = [round_trip].into_iter().chain(std::iter::repeat(Duration::ZERO));
                let proxy = DelayProxy::with_delays(delays, self.address())?.address;
                RemoteHost::websocket(format!("ws://{proxy}"))
            }
        };
        Ok(Device::remote_options(&host).init()?)
    }

    /// Its `TELETENSOR_HOME`.
    pub fn home(&self) -> &Path {
        self.home.as_ref().expect("it was given a home").path()
    }

    /// How to connect to its first device.
    pub fn options(&self) -> RemoteOptions {
        let options: RemoteOptions = self.spec.parse().expect("the printed string parses");
        self.token.iter().fold(options, |options, token| options.credential(&**token))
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
        self.printed[0].split(['/', '?']).nth(2).expect("the string has an address")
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
