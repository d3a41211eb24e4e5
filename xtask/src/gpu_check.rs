//! Packs the folder that checks a GPU on another machine.

use std::env::consts::EXE_SUFFIX;

use crate::{Result, build_bench, target_folder};

const LIMIT: u64 = 60 << 20;
const GUIDE: &str = "Run ./gpu-check, or ./gpu-check wgpu:1 for another GPU.

It needs the GPU's Vulkan or Metal driver, 300 MB of temporary space, and no network. It runs the
conformance suite in process and through a server, and then times three workloads. The language
model has SmolLM2-135M's shapes and random weights, and its logits are checked against the CPU's.
";

pub fn pack() -> Result {
    let (program, folder) = (build_bench()?, target_folder()?.join("gpu-check"));
    std::fs::create_dir_all(&folder)?;
    std::fs::write(folder.join("README.txt"), GUIDE)?;
    let bytes = std::fs::copy(program, folder.join(format!("gpu-check{EXE_SUFFIX}")))?;
    if bytes >= LIMIT {
        return Err(format!(
            "the program has {} MiB, past the limit of {}",
            bytes >> 20,
            LIMIT >> 20
        )
        .into());
    }
    println!(
        "{} holds {} MiB. Copy it to the machine with the GPU.",
        folder.display(),
        bytes >> 20
    );
    Ok(())
}
