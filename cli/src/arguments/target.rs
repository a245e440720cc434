//! The flags that say how to read a target. They are the same as those of `salt`.

use clap::Args;
use saltern_protocol::Selection;

#[derive(Args, Default)]
#[group(multiple = false)]
pub(crate) struct TargetKind {
    /// TARGET is the name of a nodegroup
    #[arg(short = 'N', long)]
    nodegroup: bool,
    /// TARGET is a compound expression, such as 'G@os:Debian and web*'
    #[arg(short = 'C', long)]
    compound: bool,
    /// TARGET is GRAIN:GLOB
    #[arg(short = 'G', long)]
    grain: bool,
    /// TARGET is GRAIN:REGEX
    #[arg(short = 'P', long)]
    grain_pcre: bool,
    /// TARGET is a list of ids, separated by commas
    #[arg(short = 'L', long)]
    list: bool,
    /// TARGET is a regular expression
    #[arg(short = 'E', long)]
    pcre: bool,
    /// TARGET is KEY:GLOB in the pillar
    #[arg(short = 'I', long)]
    pillar: bool,
    /// TARGET is KEY:REGEX in the pillar
    #[arg(short = 'J', long)]
    pillar_pcre: bool,
    /// TARGET is an IP address or network
    #[arg(short = 'S', long)]
    ipcidr: bool,
}

impl TargetKind {
    /// Returns Salt's `tgt_type`.
    pub(crate) fn name(&self) -> &'static str {
        let flags = [
            (self.nodegroup, "nodegroup"),
            (self.compound, "compound"),
            (self.grain, "grain"),
            (self.grain_pcre, "grain_pcre"),
            (self.list, "list"),
            (self.pcre, "pcre"),
            (self.pillar, "pillar"),
            (self.pillar_pcre, "pillar_pcre"),
            (self.ipcidr, "ipcidr"),
        ];
        flags.into_iter().find_map(|(is_set, name)| is_set.then_some(name)).unwrap_or("glob")
    }

    /// Returns the ids in `target`, if it is a list.
    pub(crate) fn ids<'a>(&self, target: &'a str) -> Option<Vec<&'a str>> {
        self.list.then(|| target.split([',', ' ']).filter(|id| !id.is_empty()).collect())
    }

    pub(crate) fn selection(&self, target: &str) -> Selection {
        let target = match self.ids(target) {
            Some(ids) => ids.join(","),
            None => target.into(),
        };
        Selection { kind: self.name().into(), target }
    }
}
