//! Users of this machine with homes of their own, and a server of one that notes what it is shown.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::mpsc::{Receiver, channel};

use teletensor::Credential;
use tempfile::TempDir;
use tensor_comm::Listener;
use tensor_comm::websocket::WebSocketListener;
use tensor_protocol::{HandshakeReply, Hello, Refusal};
use tensor_testkit::{Server, Transport, built, clean_command, error_line};

const NOBODY: u32 = 65534;

/// A user with no settings, whose home and temporary folder others may look into.
pub struct User(TempDir);

impl User {
    pub fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        set_mode(home.path(), 0o755);
        Self(home)
    }

    pub fn home(&self) -> &Path {
        self.0.path()
    }

    /// Gives `command` this user's environment.
    pub fn runs(&self, mut command: Command) -> Command {
        for name in ["XDG_CONFIG_HOME", "XDG_DATA_HOME", "JOURNAL_STREAM", "SLURM_JOB_ID"] {
            command.env_remove(name);
        }
        command.env("HOME", self.home()).env("TMPDIR", self.home());
        command
    }

    pub fn teletensor(&self, arguments: &[&str]) -> Command {
        let mut command = self.runs(clean_command(built("teletensor")));
        command.args(arguments);
        command
    }

    /// A server that is told nothing of who gets in.
    pub fn serve(&self, transport: Transport, arguments: &[&str]) -> Server {
        Server::from_command(&mut self.runs(Server::command(transport, arguments)), transport)
    }

    /// Lists the devices of the server at `spec`.
    pub fn visit(&self, spec: &str) -> Output {
        self.teletensor(&["devices", spec]).output().unwrap()
    }

    /// The same, by another user: under root another uid that tries this user's home, and
    /// otherwise one with another home.
    pub fn visit_by_stranger(&self, spec: &str) -> Output {
        if self.home().metadata().unwrap().uid() != 0 {
            return Self::new().visit(spec);
        }
        // The checkout may be closed to that uid.
        let program = self.home().join("teletensor");
        if !program.exists() && std::fs::hard_link(built("teletensor"), &program).is_err() {
            assert!(
                Command::new("cp")
                    .arg(built("teletensor"))
                    .arg(&program)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let mut command = self.runs(clean_command(program));
        command.args(["devices", spec]).current_dir("/").uid(NOBODY).gid(NOBODY).output().unwrap()
    }

    /// The files that this user's servers have left their tokens in.
    pub fn token_files(&self) -> Vec<PathBuf> {
        let folder = self.home().join(".config/teletensor/run");
        folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

pub fn set_mode(path: &Path, mode: u32) {
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
}

#[track_caller]
pub fn assert_let_in(output: Output) {
    assert!(output.status.success(), "{output:?}");
}

#[track_caller]
pub fn assert_refused(output: Output) {
    let line = error_line(&output);
    assert!(line.contains("did not let this client in"), "{line}");
}

/// A server that refuses everyone, and notes each client's credential.
pub struct Recorder {
    pub address: String,
    shown: Receiver<Option<Credential>>,
    _runtime: tokio::runtime::Runtime,
}

impl Recorder {
    pub fn at(address: &str) -> Self {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let mut listener = runtime.block_on(WebSocketListener::bind(address, None, &[])).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (sender, shown) = channel();
        runtime.spawn(async move {
            loop {
                let opening = std::future::poll_fn(|cx| listener.poll_accept(cx)).await.unwrap();
                let mut link = opening.await.unwrap();
                let Ok(frame) = link.receive(4096).await else { continue };
                sender.send(Hello::decode(&frame).unwrap().credential).unwrap();
                link.send(HandshakeReply::Refused { refusal: Refusal::Unauthorized }.encode())
                    .await
                    .unwrap();
                let _ = link.receive(0).await;
            }
        });
        Self { address, shown, _runtime: runtime }
    }

    /// What the clients that it has answered since the last call have shown.
    pub fn shown(&self) -> Vec<Option<Credential>> {
        self.shown.try_iter().collect()
    }
}
