//! Prints a Markdown table, a row at a time.

pub fn head<Name: ToString>(names: impl IntoIterator<Item = Name>) {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    println!("\n| {} |\n{}|", names.join(" | "), "|---".repeat(names.len()));
}

pub fn row(measure: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {measure} | {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

/// With about three digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|bound| value.abs() < **bound).count();
    format!("{value:.decimals$}")
}

/// How often a load is run, where it has no rounds of its own.
pub const RUNS: usize = 3;

pub fn median(values: &[f64]) -> f64 {
    quantile(values.to_vec(), 0.5)
}

/// The median of the runs, and their range.
pub fn spread(values: &[f64]) -> String {
    let [least, most] =
        [f64::min, f64::max].map(|pick| figure(values.iter().copied().fold(f64::NAN, pick)));
    format!("{} ({least}–{most})", figure(median(values)))
}

/// Of each run's own ratio, since a machine's speed drifts.
pub fn ratio(ours: &[f64], theirs: &[f64]) -> String {
    spread(&Vec::from_iter(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs)))
}

/// The value that this share of the values is below.
pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}
