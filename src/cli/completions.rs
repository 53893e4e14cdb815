//! `dsh-relay completions`

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;

pub fn run(shell: Shell, command: &Command) -> io::Result<()> {
    // The generators would offer hidden commands too.
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set()).cloned();
    let name = env!("CARGO_PKG_NAME");
    let mut command = Command::new(name)
        .version(env!("CARGO_PKG_VERSION"))
        .args(command.get_arguments().cloned())
        .subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, name, &mut script);
    // For bash, the generator spells a name with a hyphen in two ways, and then completes no subcommand's flags.
    let script = String::from_utf8_lossy(&script).replace("dsh__subcmd__relay", "dsh__relay");
    io::stdout().write_all(script.as_bytes())
}
