//! Real sites: 20 KB of grains, 200 KB of pillar, and returns of 200 KB to 5 MB.
//!
//! Each case runs at its usual size beside stock Salt, and at ten times that size alone. The words
//! `1x` and `10x` on the command line pick one size, and `alone` leaves stock Salt out.

pub(crate) mod backends;
pub(crate) mod cluster;
pub(crate) mod console;
pub(crate) mod downloads;
pub(crate) mod dry_run;
pub(crate) mod highstate;
pub(crate) mod huge;
pub(crate) mod jobs;
pub(crate) mod keys;
pub(crate) mod memory_fleet;
pub(crate) mod overload;
pub(crate) mod records;
pub(crate) mod returns;
pub(crate) mod rollout;
pub(crate) mod targeting;

mod site;
mod turns;

use crate::contender::Contender;
use crate::fleet::largest_fleet;
use crate::is_asked;

/// Returns the factors on the usual size of a case.
fn scales() -> Vec<usize> {
    let skips = |scale: &usize| is_asked(if *scale == 1 { "10x" } else { "1x" });
    [1, 10].into_iter().filter(|scale| !skips(scale)).collect()
}

/// Returns the sizes of a case for which each minion has its connections.
fn fleet_sizes(usual: usize) -> Vec<usize> {
    scales().into_iter().map(|scale| largest_fleet().min(usual * scale)).collect()
}

/// Returns the masters that run a case at this scale. saltern is first.
fn contenders(scale: usize) -> &'static [Contender] {
    if scale == 1 && !is_asked("alone") { &Contender::ALL } else { &[Contender::Saltern] }
}
