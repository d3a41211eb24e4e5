//! Makes each `rust` block of the manual a function or a module, named for its page.

use std::path::{Path, PathBuf};

/// What a sample may use without making it.
const GIVEN: &str = "device: Device, host: RemoteHost, x: Tensor, y: Tensor, weight: Tensor, \
    ids: Tensor, labels: Tensor, format: Quantization, model: Linear, replicas: Vec<Linear>, \
    mut optimizers: Vec<Sgd>, batch_size: usize, rows: usize, columns: usize, name: &str, \
    token: &str, spec: &str, all_weights: Vec<WeightData>, expected: TensorSpec";

fn pages() -> std::io::Result<Vec<PathBuf>> {
    let pages = Path::new("../../docs").read_dir()?.map(|entry| entry.map(|it| it.path()));
    pages.chain([Ok("../../README.md".into())]).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../README.md\ncargo::rerun-if-changed=../../docs");
    // The copy that `cargo package` builds has no manual beside it.
    let is_packaged = Path::new("Cargo.toml.orig").exists();
    let mut code = String::new();
    for page in if is_packaged { Vec::new() } else { pages()? } {
        if page.extension().is_none_or(|it| it != "md") {
            continue;
        }
        let text = std::fs::read_to_string(&page)?.replace("\r\n", "\n");
        let name = page.file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
        for (number, rest) in (1..).zip(text.split("```rust\n").skip(1)) {
            let sample = rest.split("```").next().unwrap_or_default();
            // A whole program has to bring its own imports.
            code += &match sample.contains("fn main(") {
                true => format!("mod {name}_{number} {{\n{sample}}}\n"),
                false => format!(
                    "async fn {name}_{number}({GIVEN}) -> Outcome {{\n{sample}\nOk(())\n}}\n"
                ),
            };
        }
    }
    Ok(std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("samples.rs"), code)?)
}
