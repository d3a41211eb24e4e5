//! A server whose terminal has gone, or whose log nobody reads.
#![cfg(unix)]

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::Value;
use teletensor::{ConnectionState, RemoteOptions};
use tempfile::TempDir;
use tensor_testkit::{Server, Transport, clean_command, eventually};

use crate::assert_works;

/// A stream that takes no more, and the end from which it can be read. It holds empty lines.
fn full_stream() -> (Stdio, UnixStream) {
    let (mut writer, reader) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(&[b'\n'; 1024]).is_ok() {}
    writer.set_nonblocking(false).unwrap();
    (std::os::fd::OwnedFd::from(writer).into(), reader)
}

/// A server whose output goes nowhere, so that only its announcement says where it is.
struct SilentServer {
    process: Child,
    folder: TempDir,
    options: RemoteOptions,
}

impl SilentServer {
    fn start(stdout: Stdio, stderr: Stdio) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let flags = ["--open", "--no-store", "--log-format", "json", "--name", "box"];
        let mut command = Server::command(Transport::Ws, &flags);
        command.arg("--announce").arg(folder.path()).env("TELETENSOR_HOME", folder.path());
        let process = command.stdout(stdout).stderr(stderr).spawn().unwrap();
        let file = folder.path().join("box.toml");
        eventually("it is announced", || file.exists());
        let text = std::fs::read_to_string(file).unwrap();
        let spec = text.split('"').find(|it| it.starts_with("ws://")).unwrap();
        Self { process, folder, options: spec.parse().unwrap() }
    }

    /// Makes the server log so many refusals.
    fn refuse(&self, count: usize) {
        for _ in 0..count {
            self.options.clone().device_index(9).init().unwrap_err();
        }
    }

    fn terminate(&mut self) {
        let kill = format!("kill -TERM {}", self.process.id());
        assert!(clean_command("sh").args(["-c", &kill]).status().unwrap().success());
        assert!(self.process.wait().unwrap().success());
        assert!(!self.folder.path().join("box.toml").exists());
    }
}

impl Drop for SilentServer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn a_server_whose_output_nobody_reads_serves_and_stops() {
    let [(stdout, _unread), (stderr, _unread_too)] = [full_stream(), full_stream()];
    let mut server = SilentServer::start(stdout, stderr);
    server.refuse(1100);
    assert_works(&server.options.clone().init().unwrap());
    server.terminate();
}

#[test]
fn each_log_line_is_written_or_counted_as_dropped() {
    let (stderr, log) = full_stream();
    let (printed, stdout) = std::io::pipe().unwrap();
    let mut server = SilentServer::start(stdout.into(), stderr);
    BufReader::new(&printed).read_line(&mut String::new()).unwrap();
    server.refuse(1200);
    let reader = std::thread::spawn(move || {
        let lines = BufReader::new(log).lines().map(Result::unwrap).filter(|it| !it.is_empty());
        Vec::from_iter(lines.map(|line| serde_json::from_str::<Value>(&line).unwrap()))
    });
    server.terminate();
    let lines = reader.join().unwrap();
    let dropped: u64 = lines.iter().filter_map(|line| line["dropped"].as_u64()).sum();
    let is_ours = |line: &&Value| line["message"] == "refused" || line["message"] == "draining";
    assert!(dropped > 100);
    assert_eq!(lines.iter().filter(is_ours).count() as u64 + dropped, 1201);
}

/// Runs `serve` with SIGHUP handled as `action` says, whatever the test's runner does with it.
#[allow(unsafe_code, reason = "only a call between fork and exec sets that")]
fn serve_with_hangup(action: libc::sighandler_t, folder: &TempDir) -> Server {
    use std::os::unix::process::CommandExt;

    let flags = ["--open", "--no-store", "--drain", "1h", "--name", "box"];
    let mut command = Server::command(Transport::Ws, &flags);
    command.arg("--announce").arg(folder.path()).env("TELETENSOR_HOME", folder.path());
    // SAFETY: `signal` may be called right after a fork.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        })
    };
    Server::from_command(&mut command, Transport::Ws)
}

#[test]
fn sighup_drains_however_often_it_comes_and_the_announcement_goes() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = serve_with_hangup(libc::SIG_DFL, &folder);
    let device = server.connect();
    let mut watch = device.watch_connection().unwrap().unwrap();
    server.signal("HUP");
    let state = watch.wait(Duration::from_secs(60));
    assert!(matches!(state, Some(ConnectionState::Draining { .. })), "{state:?}");
    server.signal("HUP");
    assert!(server.status().draining);
    assert_works(&device);
    drop(device);
    assert!(server.wait().success());
    assert!(!folder.path().join("box.toml").exists());
}

#[test]
fn under_nohup_sighup_stays_ignored() {
    let folder = tempfile::tempdir().unwrap();
    let server = serve_with_hangup(libc::SIG_IGN, &folder);
    server.signal("HUP");
    assert_works(&server.connect());
    assert!(!server.status().draining);
}
