//! The command line that makes a sandbox.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::folder::CallerFolder;
use super::init::{Limits, Spec};
use super::mounts::{Kind, Mount, Shown};
use super::{HOME, INIT, MODULES, Problem, Sandbox, USER, unpacked_modules, user, worker_files};
use crate::atomic::replace;

/// What the user's id looks like inside.
const UID: &str = "1000";
const SPEC: &str = "sandbox.json";

#[derive(Clone)]
pub struct Programs {
    bwrap: PathBuf,
    /// For a relay that runs as root, with the id that it changes to.
    setpriv: Option<(PathBuf, u32)>,
}

impl Programs {
    pub fn find() -> Result<Self, Problem> {
        let find = |program, package| {
            which::which(program).map_err(|_| Problem::Missing { program, package })
        };
        let bwrap = find("bwrap", "bubblewrap")?;
        let setpriv = user::other().map(|id| find("setpriv", "util-linux").map(|it| (it, id)));
        Ok(Self { bwrap, setpriv: setpriv.transpose()? })
    }
}

#[derive(Default)]
struct Words(Vec<OsString>);

impl Words {
    fn flags(&mut self, flags: &str) -> &mut Self {
        self.0.extend(flags.split_whitespace().map(OsString::from));
        self
    }

    fn word(&mut self, word: impl AsRef<OsStr>) -> &mut Self {
        self.0.push(word.as_ref().to_owned());
        self
    }
}

impl Sandbox {
    /// The program and arguments that run dsh with `arguments` in the caller's sandbox. They need the control
    /// socket as their input. The worker's folder must have its patches by now.
    pub fn command(
        &self,
        folder: &CallerFolder,
        worker_folder: &Path,
        arguments: Vec<OsString>,
    ) -> io::Result<Vec<OsString>> {
        let (files, seen_at) = worker_files(worker_folder);
        let spec = Spec {
            program: self.paths.program.clone(),
            arguments,
            environment: self.environment(),
            folder: self.paths.dsh_home.clone(),
            own_folders: self.paths.own().into(),
            loopback_hosts: self.settings.loopback_hosts().collect(),
            limits: Limits {
                memory_bytes: self.settings.memory_bytes,
                processes: self.settings.processes,
                disk_bytes: self.settings.disk_bytes,
            },
        };
        replace(&files.join(SPEC), &serde_json::to_string(&spec)?, 0o600)?;
        let mut words = self.confine(folder, worker_folder)?;
        words.word(INIT).word("sandbox-init").word(seen_at.join(SPEC));
        Ok(words.0)
    }

    /// Makes a sandbox in `scratch`, and sees that it has what dsh needs. Blocks.
    pub fn probe(&self, scratch: &Path) -> Result<(), Problem> {
        let folder = CallerFolder::new(scratch, &crate::ids::CallerId::Anonymous);
        std::fs::create_dir_all(worker_files(scratch).0)?;
        let workspace = self.paths.shared_workspace.as_ref().unwrap_or(&self.paths.workspaces);
        let mut words = self.confine(&folder, scratch)?;
        let script = r#"test -x "$1" || exit 71; test -x "$2" || exit 72; test -w "$3" || exit 73"#;
        words.flags("/bin/sh -c").word(script).word("sh").word(INIT);
        words.word(&self.paths.program).word(workspace);
        let mut command = Command::new(&words.0[0]);
        let output = command.args(&words.0[1..]).env_clear().stdin(Stdio::null()).output()?;
        let uid = user::other().unwrap_or(rustix::process::geteuid().as_raw());
        let denied = |what, path: PathBuf| Err(Problem::Denied { uid, what, path });
        match output.status.code() {
            Some(0) => Ok(()),
            Some(71) => denied("run", std::env::current_exe()?),
            Some(72) => denied("run", self.paths.program.clone()),
            Some(73) => denied("write to", workspace.clone()),
            _ => {
                Err(Problem::Bubblewrap(String::from_utf8_lossy(output.stderr.trim_ascii()).into()))
            }
        }
    }

    /// Up to the command that is to run inside.
    fn confine(&self, folder: &CallerFolder, worker_folder: &Path) -> io::Result<Words> {
        folder.create()?;
        let more = [worker_mounts(worker_folder)?, self.module_mounts(worker_folder)?].concat();
        Ok(self.around(self.paths.mounts(folder, more), ""))
    }

    /// What goes before a command of the relay's own that works on a caller's files. It gets no network, and ends
    /// with the thread that starts it.
    pub fn for_tool(&self, shown: &[Shown]) -> Vec<OsString> {
        self.around(self.paths.tool_mounts(shown), "--die-with-parent").0
    }

    /// Each bubblewrap gets the `flags`.
    fn around(&self, mut mounts: Vec<Mount>, flags: &str) -> Words {
        let mut words = Words::default();
        if let Some((setpriv, id)) = &self.programs.setpriv {
            // That user may be unable to reach the sources, so a first bubblewrap puts them where it can.
            words
                .word(&self.programs.bwrap)
                .flags(flags)
                .flags("--dev-bind / / --tmpfs /tmp --chdir /");
            for (index, Mount { kind, .. }) in mounts.iter_mut().enumerate() {
                if let Kind::ReadOnly(source) | Kind::Writable(source) = kind {
                    let real = std::mem::replace(source, format!("/tmp/{index}").into());
                    words.word("--bind").word(real).word(source);
                }
            }
            words.word("--ro-bind").word(&self.programs.bwrap).flags("/tmp/bwrap --").word(setpriv);
            words.flags(&format!("--reuid {id} --regid {id} --clear-groups /tmp/bwrap"));
        } else {
            words.word(&self.programs.bwrap);
        }
        words
            .flags(flags)
            .flags(&format!("--unshare-all --unshare-user --uid {UID} --gid {UID} --as-pid-1"));
        words.flags("--hostname sandbox --chdir / --proc /proc --dev /dev --tmpfs /tmp");
        for Mount { at, kind } in &mounts {
            match kind {
                Kind::ReadOnly(source) => words.word("--ro-bind").word(source),
                Kind::Writable(source) => words.word("--bind").word(source),
                Kind::Link(target) => words.word("--symlink").word(target),
                Kind::Folder => words.word("--dir"),
                Kind::Cover | Kind::Memory => words.word("--tmpfs"),
            }
            .word(at);
        }
        // These are in memory, where nothing would count what is written to them.
        for Mount { at, .. } in mounts.iter().filter(|it| matches!(it.kind, Kind::Cover)) {
            words.word("--remount-ro").word(at);
        }
        words.flags("--remount-ro / --");
        words
    }

    fn module_mounts(&self, worker_folder: &Path) -> io::Result<Vec<Mount>> {
        let at = Path::new(MODULES).join("pkg");
        if self.keeps_modules {
            let own = unpacked_modules(worker_folder);
            std::fs::create_dir_all(&own)?;
            user::give_all(&own)?;
            return Ok(vec![Mount { at, kind: Kind::Writable(own) }]);
        }
        let shared = std::fs::read_dir(&self.modules).into_iter().flatten().flatten();
        let shared =
            shared.map(|it| Mount { at: at.join(it.file_name()), kind: Kind::ReadOnly(it.path()) });
        Ok(shared.chain([Mount { at: at.clone(), kind: Kind::Memory }]).collect())
    }
}

/// The worker's own files, and those of `/etc` that would tell about the host.
fn worker_mounts(worker_folder: &Path) -> io::Result<Vec<Mount>> {
    let (files, seen_at) = worker_files(worker_folder);
    let mut mounts = vec![Mount { at: seen_at.to_owned(), kind: Kind::ReadOnly(files.clone()) }];
    let nobody = "nobody:x:65534:65534::/:/bin/false";
    for (name, content) in [
        ("passwd", format!("{USER}:x:{UID}:{UID}:{USER}:{HOME}:/bin/bash\n{nobody}\n")),
        ("group", format!("{USER}:x:{UID}:\nnogroup:x:65534:\n")),
        ("hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n".to_owned()),
    ] {
        replace(&files.join(name), &content, 0o644)?;
        mounts.push(Mount {
            at: Path::new("/etc").join(name),
            kind: Kind::ReadOnly(files.join(name)),
        });
    }
    user::give_all(&files)?;
    Ok(mounts)
}
