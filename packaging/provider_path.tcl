# Puts $plugins on FI_PROVIDER_PATH without hiding any other provider.

# The folders in which libfabric finds plugins by itself. Once the variable is set, it no longer looks there.
proc provider_folders {} {
    global env
    set candidates {}
    if {[info exists env(LD_LIBRARY_PATH)]} {
        set candidates [split $env(LD_LIBRARY_PATH) :]
    }
    set listed $candidates
    foreach folder [split $env(PATH) :] {
        if {[file executable $folder/mpiexec]} {
            lappend candidates [file dirname $folder]/lib64 [file dirname $folder]/lib
            break
        }
    }
    # The first libfabric among them is the one that jobs load.
    foreach folder [concat $candidates /usr/lib64 [glob -nocomplain /usr/lib/*-linux-gnu]] {
        if {[file exists $folder/libfabric.so.1]} {
            lappend listed $folder $folder/libfabric
            break
        }
    }
    set found {}
    foreach folder $listed {
        if {$folder ne "" && $folder ni $found && [llength [glob -nocomplain -directory $folder *-fi.so]]} {
            lappend found $folder
        }
    }
    return $found
}

set appended {}
if {[module-info mode load]} {
    if {[info exists env(FI_PROVIDER_PATH)] && $env(FI_PROVIDER_PATH) ne ""} {
        set first [lindex [split $env(FI_PROVIDER_PATH) :] 0]
    } else {
        set appended [provider_folders]
        set first [lindex $appended 0]
    }
    if {[file exists $first/libmlx-fi.so]} {
        # Intel's libfabric searches only its first folder in full, but loads any file that follows a plus.
        lappend appended $plugins +$plugins/librsfab-fi.so
    } elseif {[string index $first 0] eq "@"} {
        # That mark counts only at the front.
        lappend appended $plugins
    }
} elseif {[info exists env(RSFAB_APPENDED_PROVIDERS)]} {
    set appended [split $env(RSFAB_APPENDED_PROVIDERS) :]
}
if {$plugins ni $appended} {
    prepend-path FI_PROVIDER_PATH $plugins
}
if {[llength $appended]} {
    # A note for the unloading.
    setenv RSFAB_APPENDED_PROVIDERS [join $appended :]
    append-path FI_PROVIDER_PATH [join $appended :]
}
