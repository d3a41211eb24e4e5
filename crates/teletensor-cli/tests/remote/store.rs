//! The weight store.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use teletensor::nn::{WeightFiles, save_safetensors};
use teletensor::{DType, Device, Publication, Tensor, WeightData, WeightStore};
use tensor_testkit::{Server, Transport, built, clean_command, error_line, eventually};

use crate::{assert_fails, file_with};

tensor_testkit::on_every_transport!(
    weights_are_sent_once_also_across_a_restart,
    a_block_that_is_cut_short_altered_or_gone_is_sent_again,
);

const MIB: u64 = 1 << 20;

/// A weight of a loader of our own, which is no file.
#[derive(Clone)]
struct Weight(WeightData, Arc<[u8]>);

impl Weight {
    fn new(seed: u64, bytes: u64) -> Self {
        let mut all = vec![0; bytes as usize];
        fastrand::Rng::with_seed(seed).fill(&mut all);
        let all: Arc<[u8]> = all.into();
        let source = all.clone();
        let read_at = move |offset: u64, out: &mut [u8]| {
            out.copy_from_slice(&source[offset as usize..][..out.len()]);
            Ok(())
        };
        Self(WeightData::new([all.len()], DType::U8, read_at).unwrap(), all)
    }

    fn load(&self, device: &Device) -> Tensor {
        let tensor =
            Tensor::from_weights(std::slice::from_ref(&self.0), DType::U8, device).unwrap();
        assert!(tensor.to_vec::<u8>().unwrap() == *self.1);
        tensor
    }

    /// The whole MiB that a load in `device`'s new session sends.
    fn sent_to(&self, device: Device) -> u64 {
        self.load(&device);
        device.sync().unwrap();
        device.stats().unwrap().bytes_sent / MIB
    }

    fn sent(&self, server: &Server) -> u64 {
        self.sent_to(server.connect())
    }
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = path.read_dir() else { return vec![path.into()] };
    entries.flatten().flat_map(|entry| files_in(&entry.path())).collect()
}

fn blocks(server: &Server) -> Vec<PathBuf> {
    files_in(&server.home().join("store"))
        .into_iter()
        .filter(|it| it.file_name().unwrap().len() == 64)
        .collect()
}

fn disk_use(server: &Server) -> u64 {
    blocks(server).iter().map(|path| path.metadata().map_or(0, |it| it.len())).sum()
}

fn store_command(server: &Server, words: &[&str]) -> std::process::Command {
    let mut command = clean_command(built("teletensor"));
    command.env("TELETENSOR_HOME", server.home()).arg("store").args(words);
    command
}

fn store(server: &Server, words: &[&str]) -> String {
    let output = store_command(server, words).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn weights_are_sent_once_also_across_a_restart(transport: Transport) {
    let (mut server, weight) = (Server::start(transport, &[]), Weight::new(1, 5 * MIB + 3));
    assert_eq!([weight.sent(&server), weight.sent(&server)], [5, 0]);
    server.restart();
    let device = server.connect();
    weight.load(&device);
    assert!(device.stats().unwrap().bytes_sent < 1000);
    assert_eq!(server.status().store_used_bytes, 5 * MIB + 4096);
}

fn a_block_that_is_cut_short_altered_or_gone_is_sent_again(transport: Transport) {
    let (server, weight) = (Server::start(transport, &[]), Weight::new(1, 6 * MIB));
    weight.sent(&server);
    eventually("no session has it in memory", || server.status().memory_used_bytes == 0);
    let (files, device) = (blocks(&server), server.connect());
    std::fs::File::options().write(true).open(&files[0]).unwrap().set_len(100).unwrap();
    let mut altered = std::fs::read(&files[1]).unwrap();
    altered[777] ^= 1;
    std::fs::write(&files[1], altered).unwrap();
    device.offer_weights(std::slice::from_ref(&weight.0)).unwrap();
    std::fs::remove_file(&files[2]).unwrap();
    assert_eq!(weight.sent_to(device), 3);
    eventually("no session has it in memory", || server.status().memory_used_bytes == 0);
    assert_eq!(weight.sent(&server), 0);
}

#[test]
fn the_store_keeps_to_its_limit_and_evicts_what_was_used_least_recently() {
    let server = Server::start(Transport::Ws, &["--store-limit", "9MiB"]);
    let [a, b, c] = [1, 2, 3].map(|seed| Weight::new(seed, 4 * MIB));
    assert_eq!([&a, &b, &a, &c, &a, &c, &b].map(|it| it.sent(&server)), [4, 4, 0, 4, 0, 0, 3]);
    assert_eq!((disk_use(&server), server.status().store_used_bytes), (9 * MIB, 9 * MIB));
    // One that is larger than the store keeps a part there, and does not chase its own tail.
    let large = Weight::new(4, 12 * MIB);
    assert_eq!([(); 3].map(|()| large.sent(&server)), [12, 3, 3]);
    assert_eq!(disk_use(&server), 9 * MIB);
}

#[test]
fn blocks_that_a_power_cut_has_emptied_are_counted_again_as_they_come() {
    let (mut server, weight) = (Server::start(Transport::Ws, &[]), Weight::new(1, 4 * MIB));
    weight.sent(&server);
    blocks(&server).iter().for_each(|block| std::fs::write(block, []).unwrap());
    server.restart();
    assert_eq!((weight.sent(&server), server.status().store_used_bytes), (4, 4 * MIB));
}

#[cfg(unix)]
#[test]
fn a_disk_that_takes_no_more_fails_no_load() {
    let (home, plain) = (tempfile::tempdir().unwrap(), Server::command(Transport::Ws, &["--open"]));
    let mut command = clean_command("sh");
    command
        .args(["-c", "trap '' XFSZ; ulimit -f 64; exec \"$@\"", "sh"])
        .arg(plain.get_program())
        .args(plain.get_args());
    let server = Server::from_command(command.env("TELETENSOR_HOME", home.path()), Transport::Ws);
    let weight = Weight::new(1, 3 * MIB + 100);
    assert_eq!([weight.sent(&server), weight.sent(&server)], [3, 3]);
    assert_eq!(server.status().store_used_bytes, 4096);
    assert!(!home.path().join("store/draft").exists());
}

#[test]
fn a_kill_during_a_write_loses_no_other_entry() {
    let (mut server, earlier) =
        (Server::start(Transport::Ws, &["--grace", "0s"]), Weight::new(0, 3 * MIB));
    earlier.sent(&server);
    for round in 1..6 {
        let (weight, device, before) =
            (Weight::new(round, 48 * MIB), server.connect(), server.status().store_used_bytes);
        let loading = weight.clone();
        let load = std::thread::spawn(move || {
            Tensor::from_weights(&[loading.0], DType::U8, &device).and_then(|_| device.sync())
        });
        while disk_use(&server) < before + round * MIB {}
        server.restart();
        let _ = load.join().unwrap();
        assert_eq!(
            (earlier.sent(&server), server.status().store_used_bytes),
            (0, disk_use(&server))
        );
        assert!(weight.sent(&server) <= 48 - round);
    }
}

#[test]
fn each_token_has_its_own_weights_and_its_sessions_share_one_copy() {
    let tokens = file_with("ada one\nbob two\n");
    let flags = ["--token-file", tokens.to_str().unwrap()];
    let servers = [Some(Server::start(Transport::Ws, &flags)), crate::gpu::mixed_server(&flags)];
    for server in servers.into_iter().flatten() {
        let connect =
            |token: &str| server.options().credential(token).new_session().init().unwrap();
        let (weight, watcher) = (Weight::new(1, 4 * MIB), connect("one"));
        let in_use = || watcher.memory().unwrap().used / MIB;
        let [first, mut second] = [(); 2].map(|()| weight.load(&connect("one")));
        assert_eq!(in_use(), 4);
        assert_eq!(weight.sent_to(connect("two")), 4);
        eventually("the other token's copy is freed", || in_use() == 4);

        // A change in place is that session's alone, and the copy outlives whoever loaded it.
        let third = weight.load(&connect("one"));
        second
            .add_(1)
            .and_then(|()| second.slice_assign_([0], &second.narrow(0, 9, 4)?.neg()?))
            .unwrap();
        assert!(second.to_vec::<u8>().unwrap() != *weight.1);
        drop((first, second));
        eventually("one copy is left", || in_use() == 4);
        assert!(third.to_vec::<u8>().unwrap() == *weight.1);
        let mut last = third;
        last.slice_assign_([0], &Tensor::zeros([64], DType::U8, &last.device()).unwrap()).unwrap();
        last.device().sync().unwrap();
        weight.load(&watcher);
    }
}

#[test]
fn knowing_the_hashes_of_another_token_gives_nothing() {
    let tokens = file_with("ada one\nbob two\n");
    let server = Server::start(Transport::Ws, &["--token-file", tokens.to_str().unwrap()]);
    let [ada, bob] = ["one", "two"].map(|token| server.options().credential(token).init().unwrap());
    let (Weight(data, bytes), reads) =
        (Weight::new(1, 1000), std::sync::atomic::AtomicUsize::new(0));
    let _held = Tensor::from_weights(&[data], DType::U8, &ada).unwrap();
    ada.sync().unwrap();
    // It is the weight while it is hashed, and zeros when it is sent.
    let claim = move |_, out: &mut [u8]| {
        if reads.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 0 {
            out.copy_from_slice(&bytes);
        }
        Ok(())
    };
    let claimed = Tensor::from_weights(
        &[WeightData::new([1000], DType::U8, claim).unwrap()],
        DType::U8,
        &bob,
    );
    assert_fails(claimed.unwrap().to_vec::<u8>(), "bytes changed while it was being loaded");
    assert_eq!(blocks(&server).len(), 1);
}

/// A model folder with tensors of several dtypes.
fn checkpoint() -> tempfile::TempDir {
    let (folder, cpu) = (tempfile::tempdir().unwrap(), Device::cpu());
    let random = |rows, dtype| {
        Tensor::randn([rows, 1000], DType::F32, &cpu).unwrap().to_dtype(dtype).unwrap()
    };
    let tensors = [
        ("a", random(700, DType::F32)),
        ("b", random(900, DType::BF16)),
        ("c", random(3, DType::F64)),
        ("none", random(0, DType::F16)),
    ];
    save_safetensors(
        folder.path().join("model.safetensors"),
        tensors.iter().map(|(name, it)| (*name, it)),
    )
    .unwrap();
    std::fs::write(folder.path().join("config.json"), "{}").unwrap();
    std::fs::write(folder.path().join("private.txt"), "not for clients").unwrap();
    folder
}

fn loaded(files: &WeightFiles, device: &Device) -> Vec<Vec<f32>> {
    let loads = [
        (&["a"][..], DType::F16),
        (&["b", "none", "a"], DType::BF16),
        (&["b"], DType::F32),
        (&["a", "c"], DType::F32),
        (&["none"], DType::F16),
    ];
    let load =
        |(names, dtype)| files.load_joined(names, dtype, device)?.to_dtype(DType::F32)?.to_vec();
    loads.into_iter().map(load).collect::<Result<_, _>>().unwrap()
}

#[test]
fn a_checkpoint_is_offered_in_one_round_trip_and_converts_as_it_does_without_a_store() {
    let (server, folder) = (Server::start(Transport::Ws, &[]), checkpoint());
    let (files, device) = (WeightFiles::open(folder.path()).unwrap(), server.connect());
    let expected = loaded(&files, &Device::cpu());
    assert!(loaded(&files, &device) == expected);
    assert!(device.stats().unwrap().bytes_sent < 4_700_000);

    // Once the first tensor is loaded, no other needs an answer from the server.
    let device = server.connect();
    files.load("c", &device).unwrap();
    server.signal("STOP");
    let rest = ["a", "b"].map(|name| files.load(name, &device).unwrap());
    server.signal("CONT");
    assert!(rest[1].to_dtype(DType::F32).unwrap().to_vec::<f32>().unwrap() == expected[2]);
}

#[test]
fn a_published_checkpoint_loads_by_name_for_the_chosen_tokens_until_it_is_removed() {
    let (tokens, folder) = (file_with("ada one\nbob two\n"), checkpoint());
    let server = Server::start(
        Transport::Ws,
        &["--token-file", tokens.to_str().unwrap(), "--store-limit", "8MiB"],
    );
    let [ada, bob] = ["one", "two"].map(|token| server.options().credential(token).init().unwrap());
    Weight::new(1, 6 * MIB).load(&bob);
    let path = folder.path().to_str().unwrap();
    store(&server, &["add", path, "--name", "lab/model", "--to", "ada,eve"]);
    let list = store(&server, &["list"]);
    assert!(
        list.contains("lab/model") && list.contains("ada,eve") && list.contains("cache/bob-"),
        "{list}"
    );
    assert!(disk_use(&server) <= 8 * MIB);
    assert!(
        error_line(&store_command(&server, &["add", path]).output().unwrap())
            .contains("raise its limit")
    );

    assert!(
        bob.published("lab/model").unwrap().is_none()
            && ada.published("../format").unwrap().is_none()
    );
    let published = ada.published("lab/model").unwrap().unwrap();
    assert_eq!(
        (Vec::from_iter(published.file_names()), published.read("config.json")),
        (vec!["config.json"], Ok(b"{}".into()))
    );
    let files = WeightFiles::from_data("lab/model", published.tensors());
    assert!(loaded(&files, &ada) == loaded(&WeightFiles::open(path).unwrap(), &Device::cpu()));
    assert!(ada.stats().unwrap().bytes_sent < 4000);
    assert_fails(
        files.load("a", &bob).unwrap().to_vec::<f32>(),
        "does not publish \"lab/model\" to this token",
    );
    assert_fails(files.load("a", &Device::cpu()), "only on a server that publishes");

    let block =
        blocks(&server).into_iter().find(|it| it.metadata().unwrap().len() == 24_000).unwrap();
    std::fs::write(block, vec![0; 24_000]).unwrap();
    assert_fails(
        files.load("c", &ada).unwrap().to_vec::<f64>(),
        "is damaged; the operator has to add it again",
    );
    store(&server, &["remove", "lab/model"]);
    assert!(ada.published("lab/model").unwrap().is_none());
    assert!(
        error_line(&store_command(&server, &["remove", "cache/.."]).output().unwrap())
            .contains("has no")
    );
    store(
        &server,
        &["remove", list.split_whitespace().find(|word| word.starts_with("cache/")).unwrap()],
    );
    assert_eq!(disk_use(&server), 0);
}

#[test]
fn a_kill_while_a_checkpoint_is_published_leaves_the_others_whole() {
    let (server, small, large) =
        (Server::start(Transport::Ws, &[]), checkpoint(), tempfile::tempdir().unwrap());
    store(&server, &["add", small.path().to_str().unwrap(), "--name", "small"]);
    let (noise, used) = (
        Tensor::rand([32 << 20], DType::F32, &Device::cpu()).unwrap(),
        server.status().store_used_bytes,
    );
    save_safetensors(large.path().join("model.safetensors"), [("x", &noise)]).unwrap();
    let mut add =
        store_command(&server, &["add", large.path().to_str().unwrap(), "--name", "small"]);
    let mut add = add.stderr(Stdio::null()).spawn().unwrap();
    while disk_use(&server) < used + MIB {}
    add.kill().and_then(|()| add.wait()).unwrap();

    let device = server.connect();
    let files =
        WeightFiles::from_data("small", device.published("small").unwrap().unwrap().tensors());
    assert!(
        loaded(&files, &device)
            == loaded(&WeightFiles::open(small.path()).unwrap(), &Device::cpu())
    );
    store(&server, &["list"]);
    assert_eq!(server.status().store_used_bytes, used);
}

#[test]
fn a_store_of_format_1_opens_and_any_other_folder_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let write = |path: &str, bytes: &[u8]| {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| std::fs::write(path, bytes))
            .unwrap();
    };
    write("notes.txt", b"mine");
    assert_fails(WeightStore::open(folder.path(), MIB), "neither empty nor a weight store");
    write("format", b"teletensor store, format 2\n");
    assert_fails(WeightStore::open(folder.path(), MIB), "another format");

    let (cached, published) = (Weight::new(1, MIB), "published/96a4257289f9ebcbc94bfc49276f89ed");
    let hash = blake3::hash(&[1, 2, 3]);
    write("format", b"teletensor store, format 1\n");
    write(&format!("cache/anyone-d2bcc784955803c3187c4606/{}", blake3::hash(&cached.1)), &cached.1);
    write(&format!("{published}/{hash}"), &[1, 2, 3]);
    write(&format!("{published}/entry.json"), br#"{"name":"old","tokens":null,"bytes":12288}"#);
    let catalogue = format!(
        r#"{{"tensors":{{"x":{{"shape":[3],"dtype":"u8","blocks":["{hash}"]}}}},"files":{{}}}}"#
    );
    write(&format!("{published}/catalogue.json"), catalogue.as_bytes());
    let server = Server::start(Transport::Ws, &["--store", folder.path().to_str().unwrap()]);
    assert_eq!(cached.sent(&server), 0);
    let device = server.connect();
    let files = WeightFiles::from_data("old", device.published("old").unwrap().unwrap().tensors());
    assert_eq!(files.load("x", &device).unwrap().to_vec::<u8>().unwrap(), [1, 2, 3]);
    assert_fails(
        WeightStore::open(folder.path(), MIB).unwrap().publish(&Publication::new("cache/x"), drop),
        "no name",
    );
}
