//! The figures of the manual's performance page. All load goes to loopback, and ends by itself.

#![expect(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

mod contender;
mod costs;
mod fleet;
mod floors;
mod large;
mod measure;
mod plot;
mod reload;

const PARTS: [(&str, fn()); 7] = [
    ("costs", costs::run),
    ("reload", reload::run),
    ("fleet", fleet::run),
    ("upgrade", fleet::run_upgrades),
    ("large", large::run),
    ("soak", || large::on_new_master(large::soak)),
    ("expiry", || large::on_new_master(large::expiry)),
];

fn main() {
    saltern_tests::allow_many_descriptors();
    let asked: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for (name, run) in PARTS {
        if asked.is_empty() || asked.iter().any(|word| word == name) {
            println!("\n# {name}");
            run();
        }
    }
}
