fn main() {
    // UCX keeps our component on its list for good, and the helper thread runs our code until the process ends.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete,-soname,libuct_rsfab.so.0");
}
