//! Packs the folder that checks a GPU on another machine.

use std::env::consts::EXE_SUFFIX;
use std::process::Command;

use crate::{Result, build_bench, python, root, run, target_folder};

const LIMIT: u64 = 50 << 20;
const SCRIPTS: [&str; 5] = ["bench.py", "check_gpu.py", "gpu_peer.py", "served.py", "workloads.py"];
const GUIDE: &str = "Run `python3 check_gpu.py`, with the Python that has PyTorch. --help has its options.

It needs 17 GB of temporary space, 20 GB on the GPU for an 8B Llama, and no network.

On each backend that can drive the GPU, ours and PyTorch's, it runs the conformance suite and times
workloads, and then PyTorch programs beside PyTorch in one process. Those need transformers, peft and
torchvision. The models have real shapes and random weights, and every result is checked.

./gpu-check checks our own backend alone, through the GPU's Vulkan or Metal driver, and needs no Python.
It times gpu-stream, gpu-matmul, gpu-attention and gpu-decode, beside PyTorch if python3 has that with
CUDA. `./gpu-check --only gpu-matmul,gpu-attention` times just those.
";

pub fn pack() -> Result {
    let (program, folder) = (build_bench()?, target_folder()?.join("gpu-check"));
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir_all(&folder)?;
    std::fs::write(folder.join("README.txt"), GUIDE)?;
    std::fs::copy(program, folder.join(format!("gpu-check{EXE_SUFFIX}")))?;
    for script in SCRIPTS {
        std::fs::copy(root().join("xtask/python").join(script), folder.join(script))?;
    }
    // Unpacked, the wheel needs no pip there, and compresses better.
    python::install_during(|| Ok(()))?;
    let mut install = python::interpreter(&["-m", "pip", "install", "--no-deps", "--no-compile"])?;
    run(install.arg("--target").arg(&folder).arg(root()))?;
    run(Command::new("tar")
        .args(["-cJf", "gpu-check.tar.xz", "gpu-check"])
        .env("XZ_OPT", "-9")
        .current_dir(target_folder()?))?;
    let archive = folder.with_extension("tar.xz");
    let bytes = archive.metadata()?.len();
    if bytes >= LIMIT {
        return Err(format!(
            "the archive has {} MiB, past the limit of {}",
            bytes >> 20,
            LIMIT >> 20
        )
        .into());
    }
    println!(
        "{} holds {} MiB. Copy it to the machine with the GPU.",
        archive.display(),
        bytes >> 20
    );
    Ok(())
}
