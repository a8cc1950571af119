from advgeom.cli import main

main()
