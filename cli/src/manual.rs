//! The manual page and the shell completions, both made from the definition of the command line.

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::output::{self, Verdict};
use crate::{Arguments, EXIT_STATUS};

pub(crate) fn print_completions(shell: Shell) -> Result<Verdict> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "rsfab", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(Verdict::Healthy)
}

/// Prints one page that covers every subcommand. `Man::render` would instead refer to a page for each.
pub(crate) fn print_page() -> Result<Verdict> {
    let mut command = Arguments::command().disable_help_subcommand(true);
    command.build();
    let man = Man::new(command.clone())
        .source(concat!("rsfab ", env!("CARGO_PKG_VERSION")))
        .manual("User Commands");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    let mut page = String::from_utf8(page)?;

    page += ".SH COMMANDS\n";
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        page += &subsection(subcommand)?;
    }
    page += ".SH \"EXIT STATUS\"\n";
    for (code, meaning) in EXIT_STATUS.lines().filter_map(|line| line.trim().split_once("  ")) {
        page += &format!(".TP\n.B {code}\n{meaning}.\n");
    }
    page += ".SH \"SEE ALSO\"\n.BR fi_rsfab (7),\n.BR fi_info (1)\n";
    output::print(&page)?;
    Ok(Verdict::Healthy)
}

fn subsection(subcommand: &Command) -> Result<String> {
    let man = Man::new(subcommand.clone());
    let mut sections = Vec::new();
    man.render_synopsis_section(&mut sections)?;
    man.render_description_section(&mut sections)?;
    man.render_options_section(&mut sections)?;
    let sections = String::from_utf8(sections)?;
    let body = sections.lines().map(|line| if line.starts_with(".SH") { ".PP" } else { line });
    let body: Vec<_> = body.skip_while(|&line| line != ".PP").skip(1).collect();
    Ok(format!(".SS {}\n{}\n", subcommand.get_name(), body.join("\n")))
}
