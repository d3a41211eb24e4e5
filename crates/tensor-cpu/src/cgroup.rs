//! The memory that Linux's control groups leave this process.

use std::fs;
use std::path::Path;

/// The tightest limit on the process's group and those around it. `root` is the file system's.
///
/// A level whose file is missing sets no limit: its parent has not passed the controller on, or it
/// lies outside a container, whose own group is mounted as the top.
pub fn memory_limit(root: &Path) -> Option<u64> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    groups.lines().filter_map(|line| limit_of(root, line)).min()
}

/// The limit in one hierarchy, from its line of `ID:CONTROLLERS:PATH`.
fn limit_of(root: &Path, line: &str) -> Option<u64> {
    let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
    let (mount, files): (_, &[&str]) = if controllers.is_empty() {
        // Past `memory.high`, the process all but stops.
        ("sys/fs/cgroup", &["memory.max", "memory.high"])
    } else if controllers.split(',').any(|name| name == "memory") {
        ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"])
    } else {
        return None;
    };
    let levels = Path::new(group.trim_start_matches('/')).ancestors();
    let paths = levels.flat_map(|level| files.iter().map(move |it| level.join(it)));
    // No limit is written as `max`.
    let read = |path| fs::read_to_string(root.join(mount).join(path)).ok()?.trim().parse().ok();
    paths.filter_map(read).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|(path, text)| (format!("sys/fs/cgroup/{path}"), *text));
        for (path, text) in files.chain([("proc/self/cgroup".into(), groups)]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        memory_limit(root.path())
    }

    #[test]
    fn under_version_2_the_tightest_ancestor_counts() {
        let slurm = [
            ("slurm/memory.max", "9000"),
            ("slurm/job_7/memory.max", "4000"),
            ("slurm/job_7/step_0/memory.max", "max"),
            ("slurm/job_8/memory.max", "1000"),
        ];
        assert_eq!(limit("0::/slurm/job_7/step_0/task_0", &slurm), Some(4000));
        let unit = [("a:b.service/memory.max", "4000"), ("a:b.service/memory.high", "3000")];
        assert_eq!(limit("0::/a:b.service", &unit), Some(3000));
        assert_eq!(limit("0::/", &[("memory.max", "2000")]), Some(2000));
        assert_eq!(limit("0::/user", &[("user/memory.max", "max")]), None);
    }

    #[test]
    fn under_version_1_the_memory_hierarchy_counts() {
        let slurm = [
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/job/memory.limit_in_bytes", "4000"),
            ("memory/job/step/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/other/memory.limit_in_bytes", "1000"),
        ];
        assert_eq!(limit("5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/", &slurm), Some(4000));
        let container = [("memory/memory.limit_in_bytes", "2000")];
        assert_eq!(limit("4:memory:/docker/1f2e", &container), Some(2000));
    }
}
