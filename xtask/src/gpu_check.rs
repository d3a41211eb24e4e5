//! Packs the folder that checks a GPU on another machine.

use std::env::consts::EXE_SUFFIX;
use std::process::Command;

use crate::{Result, build_bench, run, target_folder};

const LIMIT: u64 = 50 << 20;
const GUIDE: &str = "Run ./gpu-check, or ./gpu-check wgpu:1 for another GPU.

It needs the GPU's Vulkan or Metal driver, 300 MB of temporary space, and no network. It runs the
conformance suite in process and through a server, and then times three workloads. The language
model has SmolLM2-135M's shapes and random weights, and its logits are checked against the CPU's.
";

pub fn pack() -> Result {
    let (program, folder) = (build_bench()?, target_folder()?.join("gpu-check"));
    std::fs::create_dir_all(&folder)?;
    std::fs::write(folder.join("README.txt"), GUIDE)?;
    std::fs::copy(program, folder.join(format!("gpu-check{EXE_SUFFIX}")))?;
    run(Command::new("tar")
        .args(["-czf", "gpu-check.tar.gz", "gpu-check"])
        .current_dir(target_folder()?))?;
    let archive = folder.with_extension("tar.gz");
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
