# Builds from the source archive: rpmbuild -tb rsfab-VERSION.tar.gz
# RSFAB_BUILT, in the environment, may name a folder of binaries to pack instead of compiling them.

# --with rustup takes Rust from PATH, where the distribution's is too old.
%bcond_with rustup

# No debug information is kept.
%global debug_package %{nil}
# GCC's link-time objects mean nothing to Rust's linker.
%global _lto_cflags %{nil}
# Nothing links with a plugin.
%global __provides_exclude_from ^%{_libdir}/(libfabric|ucx)/

Name:           rsfab
Version:        0.1.0
Release:        1%{?dist}
Summary:        Libfabric provider and UCX transport for MPI jobs
Group:          System Environment/Libraries

# rsfab itself is MIT OR Apache-2.0. The rest are the terms of linked crates and of rdma-core's types, which
# CRATE-LICENSES lists.
License:        (MIT OR Apache-2.0) AND BSD-3-Clause AND ISC AND Linux-OpenIB AND MIT AND Zlib AND Apache-2.0 WITH LLVM-exception
Source0:        rsfab-%{version}.tar.gz

BuildRequires:  clang-devel
BuildRequires:  gcc
BuildRequires:  libfabric-devel >= 1.17
BuildRequires:  make
%if %{without rustup}
BuildRequires:  cargo
BuildRequires:  rust >= 1.93
%endif
Requires:       libfabric >= 1.17
Recommends:     libibverbs
Suggests:       ucx

%description
Open MPI, Intel MPI, MPICH and MVAPICH run over rsfab unmodified: through
shared memory inside a host, and over verbs or UDP between hosts.

This package holds both plugins, the header of the provider's extensions, and
the rsfab command, which checks hosts and clusters and inspects running jobs.

%prep
%setup -q

%build
export CARGO_HOME="$PWD/cargo-home" CARGO_NET_OFFLINE=true CARGO_TARGET_DIR="$PWD/target"
[ -n "$RSFAB_BUILT" ] || make build

%install
BUILT="$RSFAB_BUILT" DESTDIR=%{buildroot} PREFIX=%{_prefix} LIBDIR=%{_libdir} MODULEFILE=none \
    packaging/install install
strip %{buildroot}%{_bindir}/rsfab %{buildroot}%{_libdir}/*/*.so*
# The rpm of Debian 12 fails to do this itself.
gzip -9n %{buildroot}%{_mandir}/man?/*

%files
%license %{_datadir}/licenses/rsfab/
%doc README.md CHANGELOG.md docs
%{_bindir}/rsfab
%{_includedir}/rdma/
%{_libdir}/libfabric/
%{_libdir}/ucx/
%{_mandir}/man1/rsfab.1*
%{_mandir}/man7/fi_rsfab.7*
%{_datadir}/bash-completion/
%{_datadir}/fish/
%{_datadir}/zsh/

%changelog
* Sat Dec 26 2026 The rsfab developers <rsfab@example.org> - 0.1.0-1
- First package.
