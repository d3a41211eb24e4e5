//! What each kind of client does.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use teletensor::{ConnectError, DType, Device, ErrorKind, RemoteOptions, Tensor, WeightData};
use tensor_protocol::{Hello, Purpose, Versions, WINDOW};
use tensor_testkit::clean_command;

use crate::greedy;

/// The server's tokens, each of which is its own name.
pub const ADMIN: &str = "operator";
pub const USER: &str = "user";
pub const GREEDY: &str = "greedy";

const SIZE: usize = 128;
/// The most steps of an ordinary session.
const STEPS: usize = 40;

/// The ways to the server.
pub struct Places {
    pub address: String,
    pub websocket: String,
    /// Through a proxy that keeps resetting its links.
    pub cut: String,
    pub iroh: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    WebSocket,
    Iroh,
    CutOff,
    Killed,
    Garbage,
    OverQuota,
    SmallTensors,
    EndlessOp,
    Hoarder,
}

pub const KINDS: [Kind; 9] = [
    Kind::WebSocket,
    Kind::Iroh,
    Kind::CutOff,
    Kind::Killed,
    Kind::Garbage,
    Kind::OverQuota,
    Kind::SmallTensors,
    Kind::EndlessOp,
    Kind::Hoarder,
];

impl Kind {
    pub fn of(client: usize) -> Self {
        match client % 20 {
            0 => Self::Killed,
            1 | 2 => Self::Garbage,
            3 | 4 => Self::OverQuota,
            5..8 => Self::Iroh,
            8..11 => Self::CutOff,
            _ if client % 100 == 11 => Self::EndlessOp,
            _ if client % 100 == 12 => Self::Hoarder,
            _ if client % 40 == 13 => Self::SmallTensors,
            _ => Self::WebSocket,
        }
    }

    /// Whether it takes so much memory that the server's is not steady while it runs.
    pub fn is_greedy(self) -> bool {
        matches!(self, Self::SmallTensors | Self::Hoarder)
    }

    /// One session, from its start to its end.
    pub fn round(self, places: &Places, random: &mut Rng) -> Result<()> {
        let connect = |spec| connect(spec, USER);
        match self {
            Self::WebSocket => work(&connect(&places.websocket)?, STEPS, random),
            Self::Iroh => work(&connect(&places.iroh)?, STEPS, random),
            // A first handshake that is reset has no session to resume.
            Self::CutOff => {
                work(&connect(&places.cut).or_else(|_| connect(&places.cut))?, STEPS, random)
            }
            Self::Killed => kill_a_client(&places.websocket, &[], random),
            Self::SmallTensors => greedy::make_small_tensors(places, random),
            Self::EndlessOp => greedy::abandon_an_op(places, random),
            Self::Hoarder => greedy::hoard_sessions(places, random),
            Self::Garbage => send_garbage(&places.address, random),
            Self::OverQuota => {
                let device = connect(&places.websocket)?;
                let refusal =
                    Tensor::ones([random.usize(5 << 20..500 << 20)], DType::F32, &device)?
                        .sum()?
                        .item::<f32>();
                ensure!(
                    refusal.is_err_and(|error| error.kind() == ErrorKind::OutOfMemory),
                    "the quota did not hold"
                );
                work(&device, STEPS, random)
            }
        }
    }
}

pub fn options(spec: &str, token: &str) -> Result<RemoteOptions, ConnectError> {
    Ok(spec
        .parse::<RemoteOptions>()
        .map_err(ConnectError::invalid)?
        .credential(token)
        .new_session())
}

pub fn connect(spec: &str, token: &str) -> Result<Device, ConnectError> {
    options(spec, token)?.init()
}

/// Loads a weight that others have too, or a new one, and checks matmuls with it on the host.
pub fn work(device: &Device, most_steps: usize, random: &mut Rng) -> Result<()> {
    let mut numbers = Rng::with_seed(if random.bool() { random.u64(..8) } else { random.u64(..) });
    let weight: Vec<f32> = (0..SIZE * SIZE).map(|_| numbers.i8(-9..10).into()).collect();
    let bytes: Vec<u8> = weight.iter().flat_map(|it| it.to_le_bytes()).collect();
    let data = WeightData::new([SIZE, SIZE], DType::F32, move |offset, out| {
        (&bytes[offset as usize..]).read_exact(out)
    })?;
    let loaded = Tensor::from_weights(&[data], DType::F32, device)?;
    let (mut sum, mut expected) = (Tensor::zeros([1, SIZE], DType::F32, device)?, vec![0.0; SIZE]);
    for _ in 0..random.usize(1..=most_steps) {
        let x: Vec<f32> = (0..SIZE).map(|_| random.i8(-9..10).into()).collect();
        sum.add_(&Tensor::from_slice(&x, [1, SIZE], device)?.matmul(&loaded)?)?;
        weight.iter().enumerate().for_each(|(at, w)| expected[at % SIZE] += x[at / SIZE] * w);
        ensure!(sum.to_vec::<f32>()? == expected, "an answer is wrong");
        sleep(Duration::from_millis(random.u64(..400)));
    }
    Ok(())
}

/// With the label `endless`, its work waits behind an endless op.
pub fn work_until_killed(spec: &str, endless: Option<&str>) -> Result<()> {
    let device = options(spec, USER)?.label(endless.unwrap_or("doomed")).init()?;
    let mut random = Rng::new();
    let _sum = endless.map(|_| greedy::endless_op(&device)).transpose()?;
    let _held = Tensor::ones([1 << 16], DType::F32, &device)?;
    println!("working");
    loop {
        work(&device, STEPS, &mut random)?;
    }
}

pub fn kill_a_client(spec: &str, flags: &[&str], random: &mut Rng) -> Result<()> {
    let mut child = clean_command(std::env::current_exe()?)
        .args(["--doomed", spec])
        .args(flags)
        .stdout(Stdio::piped())
        .spawn()?;
    let started = BufReader::new(child.stdout.as_mut().context("it has no output")?).lines().next();
    sleep(Duration::from_millis(random.u64(..3000)));
    let was_running = started.is_some() && child.try_wait()?.is_none();
    child.kill().and_then(|()| child.wait())?;
    ensure!(was_running, "a client failed before it was killed");
    Ok(())
}

/// Noise in place of the HTTP request, of the handshake, or of a session's messages.
fn send_garbage(address: &str, random: &mut Rng) -> Result<()> {
    let message = |body: &[u8]| {
        [&[0x82, 0xfe][..], &(body.len() as u16).to_be_bytes(), &[0; 4], body].concat()
    };
    let purpose =
        Purpose::Session { device: 0, window: WINDOW, grace: None, label: "garbage".into() };
    let hello = message(&Hello { credential: Some(USER.into()), purpose }.encode(Versions::OURS));
    let noise: Vec<u8> = (0..random.usize(..3000)).map(|_| random.u8(..)).collect();
    let (mut socket, stage) = (TcpStream::connect(address)?, random.usize(..4));
    if stage > 0 {
        let key = "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
        write!(
            socket,
            "GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n{key}\r\n\r\n"
        )?;
        ensure!(socket.read(&mut [0; 1024])? > 0, "the server did not upgrade a link");
    }
    let bytes = [
        noise.clone(),
        message(&noise),
        [&hello[..], &noise].concat(),
        [hello, message(&noise)].concat(),
    ];
    let _ = socket.write_all(&bytes[stage]).and_then(|()| socket.shutdown(Shutdown::Write));
    let _ = socket.read_to_end(&mut Vec::new());
    Ok(())
}
