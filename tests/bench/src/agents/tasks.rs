//! What the scripted model asks for, in the project that tests/bench/files/generate.py writes.

/// A shell command, and its output with single spaces between the words.
pub type Step = (&'static str, &'static str);

pub const TRAJECTORIES: usize = 4;

/// An everyday command that changes nothing.
pub const LOOK_AROUND: Step = (
    "git log --format=%s && rg -l 'def invoice_total' billing web stock",
    "Start billing/invoice.py",
);

pub struct Task {
    /// Each trajectory finds the place in its own way. All print `file`.
    searches: [&'static str; TRAJECTORIES],
    file: &'static str,
    change: Step,
    check: Step,
}

impl Task {
    pub fn trajectory(&self, number: usize) -> [Step; 3] {
        [(self.searches[number], self.file), self.change, self.check]
    }
}

pub const TASKS: [Task; 4] = [
    Task {
        searches: [
            "rg -l 'def invoice_total' billing web stock",
            "git grep -l 'line.cents' -- billing",
            "grep -rl 'class Line' billing web",
            "git ls-files 'billing/inv*'",
        ],
        file: "billing/invoice.py",
        change: (
            "sed -i 's/cents + line/cents * line/' billing/invoice.py && git diff --numstat billing",
            "1 1 billing/invoice.py",
        ),
        check: ("python3 -m unittest billing.test_invoice 2>&1 | tail -n1", "OK"),
    },
    Task {
        searches: [
            "rg -l toFixed billing web stock",
            "git grep -l exports.format -- web",
            "grep -rl 'cents / 100' billing web",
            "git ls-files 'web/*ce.js'",
        ],
        file: "web/price.js",
        change: (
            "echo 'exports.tax = (c) => c * 1.2;' >>web/price.js && git diff --numstat web",
            "1 0 web/price.js",
        ),
        check: ("node -p 'p = require(\"./web/price\"); p.format(p.tax(1000))'", "$12.00"),
    },
    Task {
        searches: [
            "rg -l 'pub fn take' billing web stock",
            "git grep -l checked_sub -- stock",
            "grep -rl never_negative stock web",
            "git ls-files 'stock/*shelf*'",
        ],
        file: "stock/src/shelf.rs",
        change: (
            "sed -i 's/take(/withdraw(/g' stock/src/*.rs && git diff --numstat stock",
            "1 1 stock/src/main.rs 2 2 stock/src/shelf.rs",
        ),
        check: (
            "git add stock && git grep --cached -c withdraw -- stock",
            "stock/src/main.rs:1 stock/src/shelf.rs:2",
        ),
    },
    Task {
        searches: [
            "rg -l storefront README.md billing web",
            "git grep -l storefront -- README.md web",
            "grep -rl '# Shop' README.md billing",
            "git ls-files 'READ*'",
        ],
        file: "README.md",
        change: (
            "git ls-files billing web stock >>README.md && git diff --numstat README.md",
            "8 0 README.md",
        ),
        check: (
            "python3 -c 'import os; print(sum(map(os.path.isfile, open(\"README.md\").read().split())))'",
            "8",
        ),
    },
];
