//! Runs the peers' programs, which print lines of `row figure`.

use std::env::consts::EXE_SUFFIX;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use teletensor::GpuAdapter;
use tensor_testkit::Transport;

use crate::hub::locate;
use crate::rows::OURS;
use crate::{Figures, Sides, models, ours};

pub const BURN: &str = "Burn";
pub const BURN_FUSION: &str = "Burn with fusion";
pub const TORCH: &str = "PyTorch";
pub const LLAMA: &str = "llama.cpp";
/// What stands in a peer's place for the weights that a GPU reads. PyTorch measures it.
pub const BANDWIDTH: &str = "the memory's bandwidth";

pub struct Peers {
    folder: PathBuf,
    /// What Burn's server hosts: `cpu`, or the adapter as cubecl names it.
    device: String,
    /// None unless the device is an NVIDIA GPU.
    torch_on_gpu: Option<TorchOnGpu>,
}

impl Peers {
    pub fn new(folder: PathBuf, spec: &str) -> Self {
        let adapter = spec.strip_prefix("wgpu:").and_then(|index| index.parse::<usize>().ok());
        let device = match adapter {
            None => "cpu".into(),
            Some(index) if GpuAdapter::all()[index].is_software() => "Cpu".into(),
            // Both libraries put the strongest first, and number discrete GPUs alike.
            Some(0) => "DefaultDevice".into(),
            Some(index) => format!("DiscreteGpu({index})"),
        };
        let cuda_index = adapter.and_then(|index| GpuAdapter::all()[index].cuda_index());
        let torch_on_gpu = cuda_index.map(|index| TorchOnGpu {
            python: python_in(&folder),
            script: Path::new(env!("CARGO_MANIFEST_DIR")).join("../python/gpu_peer.py"),
            device: format!("cuda:{index}"),
        });
        Self { folder, device, torch_on_gpu }
    }

    /// The figures of each of `peers` that is installed.
    pub fn measure(
        &self,
        peers: &[&'static str],
        workload: &str,
        transport: Transport,
    ) -> Result<Sides> {
        let measure = |&peer: &&'static str| {
            let figures = match peer {
                BURN => self.burn("burn", workload, transport),
                BURN_FUSION => self.burn("burn-fusion", workload, transport),
                TORCH | BANDWIDTH if workload.starts_with("gpu-") => match &self.torch_on_gpu {
                    Some(torch) => torch.measure(peer, workload),
                    None => Ok(Vec::new()),
                },
                TORCH if models::WORKLOADS.contains(&workload) => {
                    self.python("torchvision", "torch_model_peer.py", workload)
                }
                TORCH => self.python("torch", "torch_peer.py", workload),
                LLAMA => self.llama(workload),
                _ => Ok(Vec::new()),
            };
            Ok((peer, figures.context(peer)?))
        };
        peers.iter().map(measure).collect()
    }

    fn burn(&self, name: &str, workload: &str, transport: Transport) -> Result<Figures> {
        let program = self.folder.join(format!("{name}{EXE_SUFFIX}"));
        if !program.exists() {
            return Ok(Vec::new());
        }
        let (mut server, transport) =
            (Command::new(&program), if transport == Transport::Ws { "ws" } else { "iroh" });
        if self.device.ends_with(')') || self.device == "Cpu" {
            server.env("CUBECL_WGPU_DEFAULT_DEVICE", &self.device);
        }
        server
            .args(["serve", transport, if self.device == "cpu" { "cpu" } else { "wgpu" }])
            .current_dir(&self.folder)
            .env("RAYON_NUM_THREADS", "2")
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let (mut server, mut port) = (server.spawn()?, String::new());
        BufReader::new(server.stdout.as_mut().context("it has no output")?).read_line(&mut port)?;
        let figures = figures(Command::new(&program).args([port.trim(), transport, workload]));
        server.kill().and_then(|()| server.wait())?;
        figures
    }

    fn python(&self, module: &str, script: &str, workload: &str) -> Result<Figures> {
        if !has_module(&python_in(&self.folder), module) {
            return Ok(Vec::new());
        }
        let model = match workload {
            "encode" => Some(locate(models::ENCODER)?),
            "finetune" => Some(locate(ours::TRAINED_MODEL)?),
            "prefill" => Some(locate(ours::MODEL)?),
            _ => None,
        };
        figures(self.script(script)?.arg(workload).args(model))
    }

    fn script(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(python_in(&self.folder));
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../peers").join(name));
        // These pin old kernels on some machines, which would slow a peer down.
        cache_bytecode(&mut command)?
            .env_remove("OPENBLAS_CORETYPE")
            .env_remove("OPENBLAS_L2_SIZE");
        Ok(command)
    }

    fn llama(&self, workload: &str) -> Result<Figures> {
        let form = workload.strip_prefix("decode-").filter(|form| form.starts_with('q'));
        let Some(file) = self.smol_lm(form.unwrap_or("bf16"))? else { return Ok(Vec::new()) };
        figures(self.script("llama_peer.py")?.arg(workload).arg(file))
    }

    /// The seconds that llama.cpp takes for a run of `job`, whose answers it checks.
    pub fn llama_seconds(&self, file: &Path, job: &Value) -> Result<f64> {
        let mut command = self.script("llama_peer.py")?;
        let figures =
            figures(command.arg("llm-job").arg(file).arg(job.to_string())).context(LLAMA)?;
        Ok(figures.first().context("llama.cpp printed no time")?.1)
    }

    /// [`ours::MODEL`] as a GGUF file of `form`.
    pub fn smol_lm(&self, form: &str) -> Result<Option<PathBuf>> {
        let folder = locate(ours::MODEL)?;
        let commit = folder.file_name().unwrap_or_default().display();
        self.gguf(&format!("{commit}-{form}"), |target| {
            figures(self.script("gguf_files.py")?.arg(&folder).arg(target).arg(form))
        })
    }

    /// A Q4_K_M file of random weights, in the shapes of a 1B Llama.
    pub fn random_llama(&self) -> Result<Option<PathBuf>> {
        self.gguf("llama-1b-q4_k_m", |target| figures(self.script("random_llama.py")?.arg(target)))
    }

    /// The file that `write` makes once. None unless llama.cpp is installed.
    fn gguf(
        &self,
        name: &str,
        write: impl Fn(&Path) -> Result<Figures>,
    ) -> Result<Option<PathBuf>> {
        if !has_module(&python_in(&self.folder), "llama_cpp") {
            return Ok(None);
        }
        let folder = self.folder.join("gguf");
        let file = folder.join(format!("{name}.gguf"));
        if !file.exists() {
            std::fs::create_dir_all(folder)?;
            write(&file).with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(Some(file))
    }
}

/// PyTorch on a real GPU, in one process.
pub struct TorchOnGpu {
    pub python: PathBuf,
    /// Where `gpu_peer.py` is.
    pub script: PathBuf,
    /// What PyTorch calls the GPU.
    pub device: String,
}

impl TorchOnGpu {
    /// The figures of [`TORCH`] or [`BANDWIDTH`]. Other peers have none, nor has a Python without CUDA.
    pub fn measure(&self, peer: &str, workload: &str) -> Result<Figures> {
        if ![TORCH, BANDWIDTH].contains(&peer) || !has_module(&self.python, "torch") {
            return Ok(Vec::new());
        }
        let workload = if peer == BANDWIDTH { "bandwidth" } else { workload };
        figures(Command::new(&self.python).arg(&self.script).arg(workload).arg(&self.device))
    }
}

fn python_in(folder: &Path) -> PathBuf {
    folder.join(if cfg!(windows) { "venv/Scripts/python" } else { "venv/bin/python" })
}

fn has_module(python: &Path, module: &str) -> bool {
    let probe = format!("import importlib.util as it; assert it.find_spec('{module}')");
    Command::new(python).args(["-c", &probe]).output().is_ok_and(|output| output.status.success())
}

/// Keeps Python's bytecode beside this program. Without any, importing PyTorch takes several times
/// as long, and the tests' environment is installed with none.
fn cache_bytecode(command: &mut Command) -> Result<&mut Command> {
    let folder = std::env::current_exe()?.with_file_name("pycache");
    Ok(command.env("PYTHONPYCACHEPREFIX", folder).env_remove("PYTHONDONTWRITEBYTECODE"))
}

/// All rounds of a PyTorch program. Its script times both sides, and compares their results.
pub fn pytorch_program(workload: &str, peer: &'static str, rounds: u8) -> Result<Sides> {
    let mut chore = Command::new("cargo");
    chore.args(["xtask", "bench-torch", workload, "--figures", "--rounds"]).arg(rounds.to_string());
    chore.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
    let figures = figures(cache_bytecode(&mut chore)?);
    let side = |(name, figure): (String, f64)| {
        (if name == OURS { OURS } else { peer }, vec![(workload.to_owned(), figure)])
    };
    Ok(figures.with_context(|| format!("{workload} failed"))?.into_iter().map(side).collect())
}

fn figures(command: &mut Command) -> Result<Figures> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let figure = |line: &str| {
        line.split_once(' ').and_then(|(row, figure)| Some((row.to_owned(), figure.parse().ok()?)))
    };
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(figure).collect())
}
