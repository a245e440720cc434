//! How long the turns of saltern's I/O thread were.

use saltern_tests::Master;

use super::site::METRICS_PORT;

/// The bounds of the histogram's buckets, as they are written, in seconds.
const BOUNDS: [&str; 9] = ["0.001", "0.002", "0.005", "0.01", "0.02", "0.05", "0.1", "1.0", "+Inf"];

/// Runs `work`, and says how much CPU the longest turn took meanwhile.
pub(super) fn longest_during<T>(master: &Master<'_>, work: impl FnOnce() -> T) -> (String, T) {
    let read = || {
        let page = master.metrics(METRICS_PORT);
        BOUNDS.map(|bound| {
            let name = format!("saltern_io_turn_cpu_seconds_bucket{{le=\"{bound}\"}} ");
            page.lines().find_map(|line| line.strip_prefix(&name)?.parse::<u64>().ok()).unwrap()
        })
    };
    let before = read();
    let result = work();
    let after = read();

    let within = Vec::from_iter(after.iter().zip(before).map(|(after, before)| after - before));
    let all = within[BOUNDS.len() - 1];
    let longest = within.iter().position(|count| *count == all).unwrap();
    let bound = BOUNDS[longest].parse::<f64>().unwrap() * 1000.0;
    (format!("{all} turns of at most {bound} ms, {} of them over 10 ms", all - within[3]), result)
}
