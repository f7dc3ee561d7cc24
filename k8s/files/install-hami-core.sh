# Copies HAMi-core's library from $1 in its image to $2 on the node.
ls "$1" || exit
# A rename, so that running pods keep the file that they have mapped.
if ! { cp "$1" "$2.new" && chmod 755 "$2.new" && mv "$2.new" "$2"; }; then
    # Failing here would keep the agent from starting, and with it every GPU container of the node.
    echo "cannot write $2; the library that is there stays"
    rm -f "$2.new" || true
fi
