# A script: writes OUTPUT, which defines build_id() from VERSION and a hash of the files in SOURCES.
# Hosts that compile the same source apart get the same id.
set(hashes "")
foreach(file IN LISTS SOURCES)
  file(SHA1 ${file} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA1 hash "${hashes}")
string(SUBSTRING ${hash} 0 12 hash)
file(WRITE ${OUTPUT} "#include \"core/build_id.hpp\"
const char* tandem::build_id() { return \"${VERSION}, source ${hash}\"; }
")
